// Reductions of all dtypes. They go through a row in blocks that stay in the first cache.
#pragma once

#include <string>

#include "copying.h"

enum { BLOCK_BYTES = 4096 };

// A row of one operand.
struct Row {
  char* at;
  i64 step;
  int itemsize;      // that of the totals, or less for a narrow float
  int swapped_word;  // 0 in native byte order
};

template <class W, class Op>
struct Combine {
  static INLINE void run(void* total, const void* a, const void* b, i64 count) {
    INDEPENDENT
    for (i64 k = 0; k < count; k++) ((W*)total)[k] = Op::of(((const W*)a)[k], ((const W*)b)[k]);
  }
};

template <class W>
struct Divide {
  static INLINE void run(void* quotient, const void* total, u64 divisor, i64 count) {
    INDEPENDENT
    for (i64 k = 0; k < count; k++) ((W*)quotient)[k] = ((const W*)total)[k] / divisor;
  }
};

template <class Kind>
struct Widen {
  static INLINE void run(void* to, const void* from, Float8Tables tables, i64 count) {
    for (i64 k = 0; k < count; k++)
      ((float*)to)[k] = Kind::widen(((const typename Kind::Stored*)from)[k], tables);
  }
};

template <class Kind>
struct Narrow {
  static INLINE void run(void* to, const void* from, Float8Tables tables, i64 count) {
    for (i64 k = 0; k < count; k++)
      ((typename Kind::Stored*)to)[k] = Kind::narrow(((const float*)from)[k], tables);
  }
};

template <class Kind, class From>
struct Convert {
  static INLINE void run(void* to, const void* from, i64 count) {
    for (i64 k = 0; k < count; k++)
      ((typename Kind::Wide*)to)[k] = Conversion<Kind>::of(((const From*)from)[k]);
  }
};

// C++ multiplies small integers as signed ints, which must not overflow. Unsigned ones wrap around.
struct WrappingProd {
  template <class W> static W of(W a, W b) { return W(a * 1u * b); }
};

// The loops for one op and one dtype.
class Reducer {
 public:
  int wide_size = 0;  // of a total; 0 if there is no such reduction
  u64 divisor = 1;
  int subtracted = 0;  // so many of the last terms
  Float8Tables float8 = {};

  // `kind` is as in NumPy, but 'h' for float16, 'B' for bfloat16 and '8' for a float8.
  Reducer(std::string op, char kind, int size) {
    if (op == "avg") op = "sum";
    if (kind == 'b') op = op == "sum" || op == "max" || op == "any" ? "max" : "min";
    parts_ = kind == 'c' ? 2 : kind != 'b' && kind != 'i' && kind != 'u';
    if ((is_half_ = kind == 'h')) use_narrow<Half>(op);
    if (kind == 'B') use_narrow<Bfloat>(op);
    if (kind == '8') use_narrow<Float8>(op);
    if (kind == 'f' && size == 4) use_float<float>(op);
    if (kind == 'f' && size == 8) use_float<double>(op);
    if (kind == 'c' && size == 8) use_arithmetic<Complex<float>>(op);
    if (kind == 'c' && size == 16) use_arithmetic<Complex<double>>(op);
    if (kind != 'b' && kind != 'i' && kind != 'u') return;
    if (size == 1) use_integer<u8, signed char>(op, kind == 'i');
    if (size == 2) use_integer<u16, short>(op, kind == 'i');
    if (size == 4) use_integer<u32, int>(op, kind == 'i');
    if (size == 8) use_integer<u64, i64>(op, kind == 'i');
  }

  // Takes its terms in the dtype of another reducer, if both are real floats or both are complex.
  bool convert_from(const Reducer& source) {
    source_ = &source;
    if (wide_size == 2 * source.wide_size) use_conversion<Plain<double>, float>();
    if (2 * wide_size == source.wide_size)
      is_half_ ? use_conversion<Half, double>() : use_conversion<Plain<float>, double>();
    return source.wide_size && parts_ && parts_ == source.parts_;
  }

  // Combines so many terms from first to last. row_of(0) is the target, which may be one of them.
  template <class RowOf>
  void reduce(RowOf row_of, int terms, i64 length, bool streams) const {
    alignas(64) char total[BLOCK_BYTES], loaded[BLOCK_BYTES], narrow[BLOCK_BYTES / 2];
    const Row target = row_of(0);
    const bool is_direct = !streams && is_plain(target) && target.itemsize == wide_size;
    const i64 most = BLOCK_BYTES / std::max(wide_size, source_ ? source_->wide_size : 0);
    for (i64 first = 0; first < length; first += most) {
      const i64 count = std::min(most, length - first);
      char* const place = target.at + first * target.step;
      char* const last = is_direct ? place : total;
      const char* result = (source_ ? source_ : this)->load(row_of(1), first, count, total, narrow);
      if (convert_) convert_(loaded, result, count * parts_), result = loaded;
      for (int term = 2; term <= terms; term++) {
        char* into = term == terms && divisor == 1 ? last : total;
        const auto combine = term + subtracted > terms ? subtract_ : combine_;
        combine(into, result, load(row_of(term), first, count, loaded, narrow), count);
        result = into;
      }
      if (divisor != 1) divide_(last, result, divisor, count), result = last;
      if (target.itemsize < wide_size) narrow_(narrow, result, float8, count), result = narrow;
      if (result != place)
        copy_row(place, target.step, result, target.itemsize, count, target.itemsize,
                 target.swapped_word, streams);
    }
  }

  bool can_divide() const { return divide_; }
  bool can_subtract() const { return subtract_; }

 private:
  void (*combine_)(void*, const void*, const void*, i64) = nullptr;
  void (*subtract_)(void*, const void*, const void*, i64) = nullptr;
  void (*convert_)(void*, const void*, i64) = nullptr;
  void (*divide_)(void*, const void*, u64, i64) = nullptr;
  void (*widen_)(void*, const void*, Float8Tables, i64) = nullptr;
  void (*narrow_)(void*, const void*, Float8Tables, i64) = nullptr;
  const Reducer* source_ = nullptr;
  bool is_half_ = false;
  int parts_ = 0;  // the floats in a value

  static bool is_plain(const Row& row) {
    const bool is_aligned = !(uintptr_t(row.at) & (std::min(row.itemsize, 8) - 1));
    return row.step == row.itemsize && is_aligned && !row.swapped_word;
  }

  // Returns a block of a term as plain, wide values: where they lie, or else in `wide`.
  INLINE const char* load(const Row& row, i64 first, i64 count, char* wide, char* narrow) const {
    const char* values = row.at + first * row.step;
    const bool is_narrow = row.itemsize < wide_size;
    if (!is_plain(row)) {
      char* dense = is_narrow ? narrow : wide;
      copy_row(dense, row.itemsize, values, row.step, count, row.itemsize, row.swapped_word, false);
      values = dense;
    }
    if (!is_narrow) return values;
    widen_(wide, values, float8, count);
    return wide;
  }

  template <class W, class Op>
  void use() {
    combine_ = vectorised<Combine<W, Op>, void*, const void*, const void*, i64>();
    wide_size = sizeof(W);
  }

  template <class W>
  void use_sum() {
    use<W, Sum>();
    subtract_ = vectorised<Combine<W, Difference>, void*, const void*, const void*, i64>();
  }

  template <class Kind, class From>
  void use_conversion() {
    convert_ = vectorised<Convert<Kind, From>, void*, const void*, i64>();
  }

  template <class W>
  void use_order(const std::string& op) {
    if (op == "max") use<W, Max>();
    if (op == "min") use<W, Min>();
  }

  template <class W>
  void use_arithmetic(const std::string& op) {
    if (op == "sum") use_sum<W>();
    if (op == "prod") use<W, Prod>();
    divide_ = vectorised<Divide<W>, void*, const void*, u64, i64>();
  }

  template <class Unsigned, class Signed>
  void use_integer(const std::string& op, bool is_signed) {
    if (op == "sum") use_sum<Unsigned>();
    if (op == "prod") use<Unsigned, WrappingProd>();
    is_signed ? use_order<Signed>(op) : use_order<Unsigned>(op);
  }

  template <class W>
  void use_float(const std::string& op) {
    use_arithmetic<W>(op);
    use_order<W>(op);
  }

  template <class Kind>
  void use_narrow(const std::string& op) {
    use_float<float>(op);
    widen_ = vectorised<Widen<Kind>, void*, const void*, Float8Tables, i64>();
    narrow_ = vectorised<Narrow<Kind>, void*, const void*, Float8Tables, i64>();
  }
};
