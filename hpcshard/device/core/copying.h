// Copies with any strides. The source and the target share no element.
#pragma once

#include "machine.h"

// Two nested loops over runs of bytes. Steps count bytes.
struct Plane {
  i64 rows, columns, run;
  i64 to_row, to_column, from_row, from_column;
};

template <class CopyRun>
INLINE void for_each_run(char* to, const char* from, const Plane plane, CopyRun copy_run) {
  for (i64 row = 0; row < plane.rows; row++) {
    char* target = to + row * plane.to_row;
    const char* source = from + row * plane.from_row;
    for (i64 column = 0; column < plane.columns; column++)
      copy_run(target + column * plane.to_column, source + column * plane.from_column);
  }
}

template <int BYTES>
void copy_fixed_runs(char* to, const char* from, const Plane& plane) {
  for_each_run(to, from, plane, [](char* a, const char* b) { memcpy(a, b, BYTES); });
}

// A run of BYTES to twice as many is two moves that overlap, which is faster than calling memcpy.
template <int BYTES>
void copy_short_runs(char* to, const char* from, const Plane& plane) {
  for_each_run(to, from, plane, [last = plane.run - BYTES](char* a, const char* b) {
    memcpy(a, b, BYTES);
    memcpy(a + last, b + last, BYTES);
  });
}

inline void copy_plane(char* to, const char* from, const Plane& plane, bool streams) {
  const i64 run = plane.run;
  if (run == 1) return copy_fixed_runs<1>(to, from, plane);
  if (run == 2) return copy_fixed_runs<2>(to, from, plane);
  if (run == 4) return copy_fixed_runs<4>(to, from, plane);
  if (run == 8) return copy_fixed_runs<8>(to, from, plane);
  if (run == 16) return copy_fixed_runs<16>(to, from, plane);
  if (run < 4) return copy_short_runs<2>(to, from, plane);
  if (run < 8) return copy_short_runs<4>(to, from, plane);
  if (run < 16) return copy_short_runs<8>(to, from, plane);
  if (run <= 32) return copy_short_runs<16>(to, from, plane);
  if (run <= 64) return copy_short_runs<32>(to, from, plane);
  if (streams)
    for_each_run(to, from, plane, [run](char* a, const char* b) { copy_streaming(a, b, run); });
  else
    for_each_run(to, from, plane, [run](char* a, const char* b) { memcpy(a, b, run); });
}

// For a source that is dense along the rows and a target that is dense along the columns. A tile
// uses whole cache lines at both ends, while they are in the cache.
inline void transpose_plane(char* to, const char* from, const Plane& plane) {
  const i64 SIDE = 32;
  Plane tile = plane;
  for (i64 row = 0; row < plane.rows; row += SIDE)
    for (i64 column = 0; column < plane.columns; column += SIDE) {
      tile.rows = std::min(SIDE, plane.rows - row);
      tile.columns = std::min(SIDE, plane.columns - column);
      copy_plane(to + row * plane.to_row + column * plane.to_column,
                 from + row * plane.from_row + column * plane.from_column, tile, false);
    }
}

// Copies between byte orders. `word` is the size of a number, of which a complex value has two.
inline void swap_plane(char* to, const char* from, const Plane& plane, int word) {
  for_each_run(to, from, plane, [word, run = plane.run](char* a, const char* b) {
    for (i64 at = 0; at < run; at += word) std::reverse_copy(b + at, b + at + word, a + at);
  });
}

// Copies a row of values that lie a step apart. `swapped_word` is 0 if the byte orders are equal.
inline void copy_row(char* to, i64 to_step, const char* from, i64 from_step, i64 count,
                     int itemsize, int swapped_word, bool streams) {
  Plane row = {1, count, itemsize, 0, to_step, 0, from_step};
  if (to_step == itemsize && from_step == itemsize) row.columns = 1, row.run = count * itemsize;
  if (swapped_word)
    swap_plane(to, from, row, swapped_word);
  else
    copy_plane(to, from, row, streams);
}
