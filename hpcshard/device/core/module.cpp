// The module hpcshard._core. Its interface is described in hpcshard/_core.pyi.

#include "binding.h"
#include "rows.h"
#include "splits.h"

#include <sys/stat.h>

#include <numeric>

namespace {

PyTypeObject *segment_type, *table_type;

// Runs C++ code on behalf of Python.
template <class Function>
PyObject* guarded(Function function) {
  try {
    return function();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

// A Python object that holds a C++ one.
template <class T>
struct Object {
  PyObject_HEAD
  T value;

  static T& of(PyObject* object) { return ((Object*)object)->value; }

  static Owned make(PyTypeObject* type) {
    Owned object = owned(type->tp_alloc(type, 0));
    new (&of(object.get())) T();
    return object;
  }

  static void free(PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    of(object).~T();
    type->tp_free(object);
    Py_DECREF(type);
  }
};

// Segments

struct Mapping {
  std::unique_ptr<Segment> segment;  // null once it is closed
  bool is_running = false;           // in some thread, without the GIL
  bool is_waiting = false;           // a table has stopped at a barrier
  u32 rows_barrier = 0;              // the one for which rows have last been packed
};
using SegmentObject = Object<Mapping>;

PyObject* create_memory(PyObject*, PyObject* args) {
  const char* name;
  int size, half_bytes;
  if (!PyArg_ParseTuple(args, "sii", &name, &size, &half_bytes)) return nullptr;
  const int file = create_memory_file(name);
  if (file >= 0 && ftruncate(file, Segment::bytes_for(size, half_bytes)) == 0)
    return PyLong_FromLong(file);
  PyErr_SetFromErrno(PyExc_OSError);
  if (file >= 0) close(file);
  return nullptr;
}

PyObject* new_segment(PyTypeObject* type, PyObject* args, PyObject*) {
  int file, size, half_bytes, place, shares_cores;
  if (!PyArg_ParseTuple(args, "iiiip", &file, &size, &half_bytes, &place, &shares_cores))
    return nullptr;
  return guarded([&]() -> PyObject* {
    struct stat status;
    require(0 <= place && place < size && half_bytes > 0, "the place is outside the segment");
    require(!fstat(file, &status) && status.st_size == Segment::bytes_for(size, half_bytes),
            "the file is no segment of that size");
    Owned self = SegmentObject::make(type);
    void* memory = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    SegmentObject::of(self.get()).segment =
        std::make_unique<Segment>((char*)memory, size, half_bytes, place, shares_cores);
    return self.release();
  });
}

template <PyObject* (*read)(const Segment&, PyObject*)>
PyObject* reading(PyObject* self, PyObject* argument) {
  return guarded([&] {
    const Segment* segment = SegmentObject::of(self).segment.get();
    require(segment, "the segment is closed");
    return read(*segment, argument);
  });
}

PyObject* flags(const Segment& segment, PyObject*) { return PyLong_FromLong(segment.flags); }

PyObject* has_entered(const Segment& segment, PyObject* place) {
  require(0 <= integer(place) && integer(place) < segment.size, "the place is outside the segment");
  return PyBool_FromLong(segment.has_entered(integer(place)));
}

PyObject* close_segment(PyObject* self, PyObject*) {
  if (Mapping& mapping = SegmentObject::of(self); !mapping.is_running) mapping.segment.reset();
  Py_RETURN_NONE;
}

// Rows

bool is_plain(PyObject* object) {
  const auto array = (PyArrayObject*)object;
  return PyArray_Check(object) && PyArray_NDIM(array) && PyArray_ISCARRAY_RO(array) &&
         !PyDataType_REFCHK(PyArray_DESCR(array));
}

// Reads (arrays, dest, ranks). It has no columns if an array is strided or has to be converted.
Rows rows_from(PyObject* args, const Segment* segment) {
  const Items given(args, 3);
  const auto integers = [](PyObject* object) {
    const auto array = (PyArrayObject*)object;
    require(is_plain(object) && PyArray_NDIM(array) == 1 && PyArray_ISSIGNED(array) &&
                PyArray_ITEMSIZE(array) == 8, "dest and ranks are rows of int64");
    return std::pair{(const i64*)PyArray_DATA(array), i64(PyArray_SIZE(array))};
  };
  const auto [dest, count] = integers(given[1]);
  const auto [ranks, size] = integers(given[2]);
  require(segment && size == segment->size, "the segment is closed, or has other ranks");
  Rows rows = {{}, count, 0, dest, ranks};
  for (PyObject* object : Items(given[0])) {
    const auto array = (PyArrayObject*)object;
    if (!is_plain(object)) return {};
    require(PyArray_DIM(array, 0) == count, "dest is for another number of rows");
    const i64 values = PyArray_MultiplyList(PyArray_DIMS(array) + 1, PyArray_NDIM(array) - 1);
    rows.columns.push_back({PyArray_BYTES(array), values * PyArray_ITEMSIZE(array)});
    rows.row_bytes += rows.columns.back().row_bytes;
    if (rows.row_bytes > segment->half_bytes || count > segment->half_bytes) return {};
  }
  return rows;
}

PyObject* pack_rows(PyObject* self, PyObject* args) {
  return guarded([&] {
    Mapping& mapping = SegmentObject::of(self);
    const Rows rows = rows_from(args, mapping.segment.get());
    const bool can_pack = !rows.columns.empty() && !mapping.is_running && !mapping.is_waiting;
    mapping.rows_barrier = mapping.segment->barriers + 1;
    return PyLong_FromLongLong(can_pack ? rows.pack(*mapping.segment) : -1);
  });
}

PyObject* unpack_rows(PyObject* self, PyObject* args) {
  return guarded([&] {
    const Mapping& mapping = SegmentObject::of(self);
    const Rows rows = rows_from(args, mapping.segment.get());
    const Segment& segment = *mapping.segment;
    require(!rows.columns.empty() && segment.barriers == mapping.rows_barrier &&
                !mapping.is_running && !mapping.is_waiting, "another call has come in between");
    const std::vector<i64> counts = rows.arriving(segment);
    require(!counts.empty(), "the ranks are in different calls");
    Owned results = owned(PyList_New(rows.columns.size()));
    for (size_t k = 0; k < rows.columns.size(); k++) {
      const auto like = (PyArrayObject*)Items(Items(args)[0])[k];
      std::vector<npy_intp> shape(PyArray_DIMS(like), PyArray_DIMS(like) + PyArray_NDIM(like));
      shape[0] = std::accumulate(counts.begin(), counts.end(), i64(0));
      const auto dtype = (PyArray_Descr*)Py_NewRef(PyArray_DESCR(like));
      Owned result = owned(PyArray_Empty(shape.size(), shape.data(), dtype, false));
      rows.unpack(segment, counts, k, PyArray_BYTES((PyArrayObject*)result.get()));
      PyList_SET_ITEM(results.get(), k, result.release());
    }
    return results.release();
  });
}

// Tables

struct BoundTable {
  Table table;
  std::vector<Buffer> buffers;
  i64 arrays;     // how many a run is given
  Owned segment;  // may be null
  Check check;    // of the last run that had one
  bool is_repeatable = false;

  bool fits(const Items& arrays) const {
    const auto fits = [&](const Buffer& buffer) { return buffer.fits(arrays[buffer.number]); };
    return arrays.size == this->arrays && std::all_of(buffers.begin(), buffers.end(), fits);
  }

  // Tells whether Python's checks would pass. A subclass may have a mask or a unit. And arrays
  // that overlap must lie to each other as those did which Python has checked.
  bool need_no_check(const Items& arrays) const {
    for (i64 k = 0; k < arrays.size; k++) {
      if (arrays[k] != Py_None && !PyArray_CheckExact(arrays[k])) return false;
      for (i64 other = 0; other < arrays.size && buffers[k].bytes_written; other++) {
        const Buffer &a = buffers[k], &b = buffers[other];
        const i64 distance = intptr_t(address(arrays[other])) - intptr_t(address(arrays[k]));
        const bool overlap = b.high && distance + b.low < a.high && a.low < distance + b.high;
        if (overlap && distance != intptr_t(b.checked_at) - intptr_t(a.checked_at)) return false;
      }
    }
    return true;
  }

  // The caller has to hold the arrays, which must fit.
  int run(const Items& arrays, const Check* check, i64 position, Patience patience) {
    Mapping alone, &mapping = segment ? SegmentObject::of(segment.get()) : alone;
    require(!segment || mapping.segment, "the segment is closed");
    if (mapping.is_running || (mapping.is_waiting && !position)) return BUSY;
    require(!position || (mapping.is_waiting && u64(position) <= table.rounds.size()),
            "there is no such position");
    char* few[64];
    std::vector<char*> many(table.bases > std::size(few) ? table.bases : 0);
    char** bases = many.empty() ? few : many.data();
    for (const Buffer& buffer : buffers) bases[buffer.base] = address(arrays[buffer.number]);
    int status;
    mapping.is_running = true;
    Py_BEGIN_ALLOW_THREADS
    status = table.run(bases, mapping.segment.get(), check, position, patience);
    Py_END_ALLOW_THREADS
    mapping.is_running = false, mapping.is_waiting = status > 0;
    return status;
  }

  static char* address(PyObject* array) {
    return array == Py_None ? nullptr : PyArray_BYTES((PyArrayObject*)array);
  }
};
using TableObject = Object<BoundTable>;

PyObject* new_table(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject *rounds, *arrays, *segment, *float8_tables;
  int is_repeatable = false, streams = -1;
  if (!PyArg_ParseTuple(args, "OOOO|pi", &rounds, &arrays, &segment, &float8_tables, &is_repeatable,
                        &streams))
    return nullptr;
  return guarded([&] {
    Owned self = TableObject::make(type);
    BoundTable& bound = TableObject::of(self.get());
    const Owned held = owned(PySequence_Tuple(arrays));  // making the rounds runs Python code
    bound.arrays = Items(held.get()).size, bound.is_repeatable = is_repeatable;
    require(segment == Py_None || Py_IS_TYPE(segment, segment_type), "that is no segment");
    if (segment != Py_None) bound.segment.reset(Py_NewRef(segment));
    const Segment* shared = bound.segment ? SegmentObject::of(segment).segment.get() : nullptr;
    Binder binder(bound.table, bound.buffers, held.get(), shared, float8_tables);
    for (i64 k = 0; is_repeatable && k < bound.arrays; k++) binder.buffer(k);
    const Owned iterator = owned(PyObject_GetIter(rounds));
    while (const Owned round{PyIter_Next(iterator.get())}) binder.add_round(Items(round.get(), 3));
    if (PyErr_Occurred()) throw PythonError();
    binder.choose_streaming(streams);
    return self.release();
  });
}

PyObject* fits(PyObject* self, PyObject* arrays) {
  return guarded([&] { return PyBool_FromLong(TableObject::of(self).fits(Items(arrays))); });
}

// Reads little-endian words, so that the flags are the last two bytes of a hash on any machine.
Check check_from(PyObject* bytes) {
  const i64 size = PyBytes_Check(bytes) ? PyBytes_GET_SIZE(bytes) : 0;
  require(size == 16 || size == 24, "a check has 16 bytes, or 24 with a balance");
  u64 words[3] = {};
  for (int k = 0; k < size; k++) words[k / 8] |= u64(u8(PyBytes_AS_STRING(bytes)[k])) << k % 8 * 8;
  return {{words[0], words[1]}, words[2]};
}

PyObject* run(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    require(count == 1 || count == 5, "run takes 1 argument or 5");
    BoundTable& bound = TableObject::of(self);
    const Items arrays(args[0]);
    if (!bound.fits(arrays)) return PyLong_FromLong(MISFIT);
    if (count == 1) return PyLong_FromLong(bound.run(arrays, nullptr, 0, {}));
    const Patience patience = {PyFloat_AsDouble(args[3]), args[4] == Py_True};
    if (PyErr_Occurred()) throw PythonError();
    if (args[1] == Py_None)
      return PyLong_FromLong(bound.run(arrays, nullptr, integer(args[2]), patience));
    const Check check = bound.check = check_from(args[1]);
    for (Buffer& buffer : bound.buffers) buffer.checked_at = bound.address(arrays[buffer.number]);
    return PyLong_FromLong(bound.run(arrays, &check, integer(args[2]), patience));
  });
}

PyObject* repeat(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Patience PATIENCE = {5e-4, false};
  return guarded([&]() -> PyObject* {
    require(count == 3 && PyList_Check(args[2]), "repeat takes arrays, a caller and a list");
    BoundTable& bound = TableObject::of(self);
    const Items arrays(args[0]);
    require(bound.is_repeatable, "the table has not been bound to be repeated");
    if (PyList_GET_SIZE(args[2]) || !bound.fits(arrays) || !bound.need_no_check(arrays))
      Py_RETURN_FALSE;
    const Check check = bound.check;
    const int status = bound.run(arrays, &check, 0, PATIENCE);
    if (status == DONE || status == BUSY) return PyBool_FromLong(status == DONE);
    const Owned call = owned(Py_BuildValue("OOi", args[1], args[0], status));
    return PyList_Append(args[2], call.get()) ? nullptr : Py_NewRef(Py_None);
  });
}

// Splits

PyObject* digest(PyObject*, PyObject* numbers) {
  return guarded([&] {
    Digest digest;
    for (PyObject* number : Items(numbers)) digest.add(integer(number));
    return PyLong_FromUnsignedLongLong(digest.value);
  });
}

bool have_like_rows(PyObject* input, PyObject* output) {
  const auto a = (PyArrayObject*)input, b = (PyArrayObject*)output;
  return PyArray_CheckExact(input) && PyArray_CheckExact(output) && is_plain(input) &&
         is_plain(output) && PyArray_ISWRITEABLE(b) && PyArray_NDIM(a) == PyArray_NDIM(b) &&
         PyArray_CompareLists(PyArray_DIMS(a) + 1, PyArray_DIMS(b) + 1, PyArray_NDIM(a) - 1) &&
         PyArray_EquivTypes(PyArray_DESCR(a), PyArray_DESCR(b));
}

PyObject* bind_splits(PyObject* self, PyObject* args) {
  return guarded([&]() -> PyObject* {
    const Items given(args, 6), places(given[4]);
    const Segment* segment = SegmentObject::of(self).segment.get();
    require(segment && places.size == segment->size, "the segment is closed, or has other ranks");
    if (!have_like_rows(given[1], given[0])) Py_RETURN_NONE;
    const Owned table = TableObject::make(table_type);
    BoundTable& bound = TableObject::of(table.get());
    bound.arrays = 2, bound.is_repeatable = true, bound.check = check_from(given[5]);
    bound.segment.reset(Py_NewRef(self));
    bound.buffers.reserve(2);
    for (PyObject* array : {given[1], given[0]})
      bound.buffers.emplace_back(array, bound.buffers.size(), bound.table.bases++).checked_at =
          BoundTable::address(array);
    Buffer &input = bound.buffers[0], &output = bound.buffers[1];
    output.bytes_written = output.high;
    const i64 distance = intptr_t(output.checked_at) - intptr_t(input.checked_at);
    if ((distance < input.high && -distance < output.high) ||
        !add_all_to_all(bound.table, {input, given[3], places.size},
                        {output, given[2], places.size}, places, *segment, bound.check.balance))
      Py_RETURN_NONE;
    return Py_BuildValue("OK", table.get(), (unsigned long long)bound.check.balance);
  });
}

// The module

template <class T>
PyTypeObject* add_type(PyObject* module, const char* name, newfunc make, PyMethodDef* methods) {
  PyType_Slot slots[] = {{Py_tp_new, (void*)make},
                         {Py_tp_dealloc, (void*)Object<T>::free},
                         {Py_tp_methods, methods},
                         {}};
  PyType_Spec spec = {name, sizeof(Object<T>), 0, Py_TPFLAGS_DEFAULT, slots};
  const auto type = (PyTypeObject*)owned(PyType_FromSpec(&spec)).release();
  return PyModule_AddType(module, type) ? throw PythonError() : type;
}

PyMethodDef segment_methods[] = {{"flags", reading<flags>, METH_NOARGS, nullptr},
                                 {"has_entered", reading<has_entered>, METH_O, nullptr},
                                 {"pack_rows", pack_rows, METH_VARARGS, nullptr},
                                 {"unpack_rows", unpack_rows, METH_VARARGS, nullptr},
                                 {"bind_splits", bind_splits, METH_VARARGS, nullptr},
                                 {"close", close_segment, METH_NOARGS, nullptr},
                                 {}};
PyMethodDef table_methods[] = {{"fits", fits, METH_O, nullptr},
                               {"run", (PyCFunction)(void*)run, METH_FASTCALL, nullptr},
                               {"repeat", (PyCFunction)(void*)repeat, METH_FASTCALL, nullptr},
                               {}};
PyMethodDef functions[] = {{"create_memory", create_memory, METH_VARARGS, nullptr},
                           {"digest", digest, METH_O, nullptr},
                           {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "hpcshard._core", nullptr, -1, functions};

}  // namespace

PyMODINIT_FUNC PyInit__core() {
  import_array();
  return guarded([] {
    Owned module = owned(PyModule_Create(&definition));
    PyObject* core = module.get();
    segment_type = add_type<Mapping>(core, "hpcshard._core.Segment", new_segment, segment_methods);
    table_type = add_type<BoundTable>(core, "hpcshard._core.Table", new_table, table_methods);
    return module.release();
  });
}
