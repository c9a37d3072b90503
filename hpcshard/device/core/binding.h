// Binding rounds of box operations, as plan/ makes them, to the shapes and strides of arrays.
// All bounds are checked here. A run then only has to see that its arrays lie in the same way.
#pragma once

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include <map>
#include <memory>

#include "table.h"

struct PythonError {};  // Python's own exception has been set

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline Owned owned(PyObject* result) { return result ? Owned(result) : throw PythonError(); }

inline void require(bool holds, const char* rule) {
  if (holds) return;
  PyErr_SetString(PyExc_ValueError, rule);
  throw PythonError();
}

inline i64 integer(PyObject* number) {
  const i64 value = PyLong_AsLongLong(number);
  return value == -1 && PyErr_Occurred() ? throw PythonError() : value;
}

// The items of a list or a tuple.
struct Items {
  PyObject** first;
  i64 size;
  Items(PyObject* items, i64 least = 0) {
    require(PyList_Check(items) || PyTuple_Check(items), "the core takes lists and tuples");
    first = PySequence_Fast_ITEMS(items), size = PySequence_Fast_GET_SIZE(items);
    require(size >= least, "a tuple is too short");
  }
  PyObject* operator[](i64 number) const { return first[number]; }
  PyObject** begin() const { return first; }
  PyObject** end() const { return first + size; }
};

inline PyArray_Descr* as_dtype(PyObject* object) {
  const auto dtype = (PyArray_Descr*)object;
  require(PyArray_DescrCheck(object) && !PyDataType_REFCHK(dtype), "that is no dtype of numbers");
  return dtype;
}

// How one of a table's buffers has to lie.
struct Buffer {
  size_t number;  // among the arrays of a run
  int base;
  Owned dtype;  // null if the buffer is None
  std::vector<i64> shape, strides;
  i64 low = 0, high = 0;  // the range of its bytes, from its address
  i64 bytes_written = 0;
  char* checked_at = nullptr;  // its address in the last run whose arrays Python had checked

  Buffer(PyObject* object, size_t number, int base) : number(number), base(base) {
    if (object == Py_None) return;
    require(PyArray_Check(object), "a buffer is a NumPy array or None");
    const auto array = (PyArrayObject*)object;
    dtype.reset(Py_NewRef((PyObject*)as_dtype((PyObject*)PyArray_DESCR(array))));
    shape.assign(PyArray_DIMS(array), PyArray_DIMS(array) + PyArray_NDIM(array));
    strides.assign(PyArray_STRIDES(array), PyArray_STRIDES(array) + PyArray_NDIM(array));
    if (!PyArray_SIZE(array)) return;
    high = PyArray_ITEMSIZE(array);
    for (size_t axis = 0; axis < shape.size(); axis++)
      (strides[axis] < 0 ? low : high) += strides[axis] * (shape[axis] - 1);
  }

  bool fits(PyObject* object) const {
    if (!dtype) return object == Py_None;
    if (!PyArray_Check(object)) return false;
    const auto array = (PyArrayObject*)object;
    if (size_t(PyArray_NDIM(array)) != shape.size()) return false;
    for (size_t axis = 0; axis < shape.size(); axis++) {
      if (PyArray_DIM(array, axis) != shape[axis]) return false;
      if (PyArray_STRIDE(array, axis) != strides[axis] && shape[axis] > 1 && high) return false;
    }
    const auto ours = (PyArray_Descr*)dtype.get(), theirs = PyArray_DESCR(array);
    const bool is_alike = ours->type_num == theirs->type_num &&
                          PyDataType_ELSIZE(ours) == PyDataType_ELSIZE(theirs) &&
                          PyArray_ISNBO(ours->byteorder) == PyArray_ISNBO(theirs->byteorder);
    return is_alike && (!bytes_written || PyArray_ISWRITEABLE(array));
  }
};

class Binder {
 public:
  // `float8_tables` gives the two arrays of Float8Tables for a dtype, and has to keep them.
  Binder(Table& table, std::vector<Buffer>& buffers, Items arrays, const Segment* segment,
         PyObject* float8_tables)
      : table_(table), buffers_(buffers), arrays_(arrays), segment_(segment),
        float8_tables_(float8_tables) {}

  // A call may have thousands of arrays, so a table knows only those that it has asked for.
  Buffer& buffer(i64 number) {
    number += number < 0 ? arrays_.size : 0;
    require(0 <= number && number < arrays_.size, "there is no such buffer");
    const auto [known, is_new] = by_number_.emplace(number, buffers_.size());
    if (is_new) {
      by_base_[table_.bases] = buffers_.size();
      buffers_.emplace_back(arrays_[number], number, table_.bases++);
    }
    return buffers_[known->second];
  }

  // A round is (pack, local, unpack), and with a barrier also (sends, receives). A message is
  // (peer's place, offset, bytes). Then region -1 lies in the first of them, -2 in the next, ...
  void add_round(const Items& parts) {
    Round& round = table_.rounds.emplace_back();
    if ((round.has_barrier = parts.size > 3)) {
      require(parts.size == 5, "a round has sends and receives, or neither");
      for (PyObject* to : Items(parts[3])) round.sends.push_back(message(Items(to, 3), OUTGOING));
      for (PyObject* receive : Items(parts[4])) {
        if (round.receives.size() == message_bases_.size())
          message_bases_.push_back(table_.bases++);
        const int base = message_bases_[round.receives.size()];
        round.receives.push_back(message(Items(receive, 3), base));
      }
    }
    for (auto [number, boxes] : {std::pair{0, &round.pack}, {1, &round.local}, {2, &round.unpack}})
      for (PyObject* op : Items(parts[number])) add_op(Items(op, 4), round, *boxes);
  }

  // A result that is too large for the cache is written past it, unless it has just been read.
  // The caller may know better, and say 0 or 1.
  void choose_streaming(int told) {
    for (Round& round : table_.rounds)
      for (auto boxes : {&round.pack, &round.local, &round.unpack})
        for (Box& box : *boxes) {
          const int base = box.views[0].base;
          const auto is_target = [&](const View& view) { return view.base == base; };
          box.streams = base != OUTGOING &&
                        (told < 0 ? buffers_[by_base_[base]].bytes_written >= STREAMED_BYTES
                                  : told) &&
                        std::none_of(box.views.begin() + 1, box.views.end(), is_target);
          table_.streams |= box.streams;
        }
  }

 private:
  enum : i64 { STREAMED_BYTES = 4 << 20 };
  Table& table_;
  std::vector<Buffer>& buffers_;
  const Items arrays_;
  const Segment* segment_;
  PyObject* float8_tables_;
  std::map<std::tuple<std::string, int, i64, i64, int>, const Reducer*> reducers_;
  std::map<i64, size_t> by_number_, by_base_;  // where in buffers_
  std::vector<int> message_bases_;             // of the first message received, the second, ...

  Message message(const Items& fields, int base) const {
    const i64 peer = integer(fields[0]), offset = integer(fields[1]), bytes = integer(fields[2]);
    require(segment_ && 0 <= peer && peer < segment_->size, "a peer is outside the segment");
    require(offset >= 0 && bytes >= 0 && bytes <= segment_->half_bytes - offset,
            "a message is too large");
    return {int(peer), offset, bytes, base};
  }

  // An op is (target, sources, reduction, value). It is left out if one of its buffers is None.
  void add_op(const Items& op, const Round& round, std::vector<Box>& boxes) {
    Box box;
    i64 count = 1;
    for (PyObject* extent : Items(Items(op[0], 5)[2])) {
      box.extents.push_back(integer(extent));
      require(box.extents.back() >= 0 && !__builtin_mul_overflow(count, box.extents.back(), &count),
              "a box has an impossible shape");
    }
    const Items sources(op[1]);
    box.views.reserve(2 + sources.size);
    if (!count || !add_view(box, Items(op[0]), round)) return;
    require(PyBytes_Check(op[3]), "an op's value is bytes");
    if (!sources.size || PyBytes_GET_SIZE(op[3])) add_value(box, op[3]);
    for (PyObject* source : sources)
      if (!add_view(box, Items(source, 5), round)) return;

    i64 itemsize = box.views[0].itemsize, wide_size = itemsize, source_size = 0;
    if (op[2] != Py_None) {
      const Items how(op[2], 6);
      box.reducer = reducer(how);
      itemsize = PyDataType_ELSIZE(as_dtype(how[1])), wide_size = box.reducer->wide_size;
      if (how[5] != Py_None) source_size = PyDataType_ELSIZE(as_dtype(how[5]));
      require(box.reducer->subtracted + 1 < i64(box.views.size()), "the first term is added");
    }
    require((box.reducer && !source_size) || box.views.size() == 2, "a copy has one source");
    const View& target = box.views[0];
    for (const View& view : box.views) {
      const bool is_received = view.base >= FIRST_FREE_BASE && !by_base_.count(view.base);
      const int word = view.swapped_word, other = target.swapped_word;
      require(box.reducer || !word || !other || word == other, "an op mixes dtypes");
      require(source_size && &view != &target
                  ? view.itemsize == source_size
                  : view.itemsize == itemsize || view.itemsize == wide_size,
              "an op mixes dtypes");
      require(view.base != OUTGOING || &boxes == &round.pack, "only packing writes messages");
      require(!is_received || &boxes == &round.unpack, "only unpacking reads messages");
      require(!is_received || &view != &target, "a received message is read-only");
    }
    if (target.base != OUTGOING) buffers_[by_base_[target.base]].bytes_written += count * itemsize;
    box.simplify();
    boxes.push_back(std::move(box));
  }

  // A region is (buffer, start, shape, along, dtype).
  bool add_view(Box& box, const Items& region, const Round& round) {
    const Items start(region[1]), shape(region[2]);
    require(size_t(shape.size) == box.extents.size(), "an op mixes shapes");
    for (i64 axis = 0; axis < shape.size; axis++)
      require(integer(shape[axis]) == box.extents[axis], "an op mixes shapes");
    View& view = box.views.emplace_back();
    view.steps.resize(shape.size);
    const i64 number = integer(region[0]);
    if (number < 0 && round.has_barrier) {
      const size_t message = ~number, sends = round.sends.size();
      require(message < sends + round.receives.size(), "there is no such message");
      const auto& found = message < sends ? round.sends[message] : round.receives[message - sends];
      view.base = found.base;
      place_packed(view, box, start, region[4], found.bytes);
      view.offset += message < sends ? found.offset : 0;
      return true;
    }
    const Buffer& buffer = this->buffer(number);
    if (!buffer.dtype) return false;
    view.base = buffer.base;
    if (region[4] == Py_None) {
      place_in_array(view, box, start, region[3], buffer);
    } else {
      require(buffer.shape.size() == 1 && buffer.high == buffer.shape[0], "messages lie in bytes");
      place_packed(view, box, start, region[4], buffer.high);
    }
    return true;
  }

  static void place_packed(View& view, const Box& box, const Items& start, PyObject* dtype,
                           i64 room) {
    require(start.size == 1, "a packed region starts at one offset");
    view.offset = integer(start[0]);
    i64 bytes = view.itemsize = PyDataType_ELSIZE(as_dtype(dtype));
    for (size_t axis = box.extents.size(); axis--;) {
      view.steps[axis] = bytes;
      require(!__builtin_mul_overflow(bytes, box.extents[axis], &bytes), "a box is too large");
    }
    require(view.offset >= 0 && bytes <= room - view.offset, "a region exceeds its message");
  }

  static void place_in_array(View& view, const Box& box, const Items& start, PyObject* along,
                             const Buffer& buffer) {
    const i64 axes = buffer.shape.size();
    require(start.size == axes, "a region and its array have different axes");
    i64 lowest[NPY_MAXDIMS], highest[NPY_MAXDIMS];
    for (i64 axis = 0; axis < axes; axis++) lowest[axis] = highest[axis] = integer(start[axis]);
    for (size_t k = 0; k < box.extents.size(); k++) {
      i64 axis = k, step = 1, reach;
      if (along != Py_None) {
        const Items pair(Items(along, box.extents.size())[k], 2);
        axis = integer(pair[0]), step = integer(pair[1]);
      }
      if (!step) continue;
      require(0 <= axis && axis < axes, "a region and its array have different axes");
      i64& end = (step < 0 ? lowest : highest)[axis];
      require(!__builtin_mul_overflow(step, box.extents[k] - 1, &reach) &&
                  !__builtin_add_overflow(end, reach, &end) && end >= 0 && end < buffer.shape[axis],
              "a region exceeds its array");
      view.steps[k] = box.extents[k] > 1 ? step * buffer.strides[axis] : 0;
    }
    for (i64 axis = 0; axis < axes; axis++) {
      require(lowest[axis] >= 0 && highest[axis] < buffer.shape[axis],
              "a region exceeds its array");
      view.offset += integer(start[axis]) * buffer.strides[axis];
    }
    const auto dtype = (PyArray_Descr*)buffer.dtype.get();
    view.itemsize = PyDataType_ELSIZE(dtype);
    if (!PyArray_ISNBO(dtype->byteorder)) view.swapped_word = view.itemsize >> (dtype->kind == 'c');
  }

  void add_value(Box& box, PyObject* value) {
    const char* bytes = PyBytes_AS_STRING(value);
    const int size = PyBytes_GET_SIZE(value);
    const std::vector<i64> no_steps(box.extents.size());
    box.views.push_back({VALUES, i64(table_.values.size()), size, 0, no_steps});
    table_.values.insert(table_.values.end(), bytes, bytes + size);
  }

  // A reduction is (op, dtype, terms, divisor, subtracted, source).
  const Reducer* reducer(const Items& how) {
    const char* op = PyUnicode_AsUTF8(how[0]);
    if (!op) throw PythonError();
    const i64 divisor = integer(how[3]), subtracted = integer(how[4]);
    const int source = how[5] == Py_None ? -1 : as_dtype(how[5])->type_num;
    const Reducer*& known = reducers_[{op, as_dtype(how[1])->type_num, divisor, subtracted, source}];
    if (known) return known;
    Reducer& made = new_reducer(op, how[1]);
    require(made.wide_size && (divisor == 1 || (divisor > 1 && made.can_divide())) &&
                (!subtracted || (subtracted > 0 && subtracted <= INT_MAX && made.can_subtract())) &&
                (source < 0 || made.convert_from(new_reducer("sum", how[5]))),
            "there is no such reduction for this dtype");
    made.divisor = divisor, made.subtracted = subtracted;
    return known = &made;
  }

  Reducer& new_reducer(const char* op, PyObject* of) {
    const PyArray_Descr* dtype = as_dtype(of);
    const i64 size = PyDataType_ELSIZE(dtype);
    char kind = dtype->type_num == NPY_HALF ? 'h' : dtype->kind;
    if (PyTypeNum_ISUSERDEF(dtype->type_num)) kind = size == 2 ? 'B' : size == 1 ? '8' : 'V';
    Reducer& made = table_.reducers.emplace_back(op, kind, size);
    if (kind == '8') {
      const Owned tables = owned(PyObject_CallOneArg(float8_tables_, of));
      const Items pair(tables.get(), 2);
      made.float8 = {(const float*)bytes_of(pair[0], 256 * 4),
                     (const u8*)bytes_of(pair[1], 1 << 18)};
    }
    return made;
  }

  static void* bytes_of(PyObject* object, i64 bytes) {
    const auto array = (PyArrayObject*)object;
    require(PyArray_Check(object) && PyArray_ISCARRAY_RO(array) && PyArray_NBYTES(array) == bytes,
            "a table of float8 values has the wrong size");
    return PyArray_DATA(array);
  }
};
