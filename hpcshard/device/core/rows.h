// Sorting the rows of arrays straight into a segment, for a small migration. No table can describe
// that, since only the values of `dest` say where a row goes.
//
// A message has the number of its rows, and then the rows of each array in turn.
#pragma once

#include <utility>
#include <vector>

#include "segment.h"

struct Rows {
  struct Column {
    const char* data;  // contiguous
    i64 row_bytes;
  };
  std::vector<Column> columns;
  i64 count, row_bytes;  // the latter of all columns together
  const i64* dest;       // a rank of the job for each row
  const i64* ranks;      // those of the segment, sorted

  // Returns how many rows leave, or -1 if they do not fit or one has no rank to go to.
  i64 pack(Segment& segment) const {
    std::vector<i64> counts(segment.size);
    std::vector<std::pair<i64, int>> leaving;  // each row with its place
    leaving.reserve(count);
    for (i64 row = 0; row < count; row++) {
      if (dest[row] == ranks[segment.place]) continue;
      const i64* found = std::lower_bound(ranks, ranks + segment.size, dest[row]);
      if (found == ranks + segment.size || *found != dest[row]) return -1;
      counts[leaving.emplace_back(row, found - ranks).second]++;
    }
    const i64 total = leaving.size();
    if (total * row_bytes + segment.size * COUNT_BYTES > segment.half_bytes) return -1;

    std::vector<char*> ends(segment.size);
    char* end = segment.outgoing();
    for (int peer = 0; peer < segment.size; peer++) {
      segment.address(peer, end - segment.outgoing());
      memcpy(end, &counts[peer], COUNT_BYTES);
      ends[peer] = end + COUNT_BYTES;
      end = ends[peer] + counts[peer] * row_bytes;
    }
    for (const auto& [data, bytes] : columns)
      for (const auto& [row, place] : leaving) append(ends[place], data + row * bytes, bytes);
    return total;
  }

  // After the barrier: how many rows each rank has for this one. Empty if a message is malformed.
  std::vector<i64> arriving(const Segment& segment) const {
    std::vector<i64> counts(segment.size);
    for (int peer = 0; peer < segment.size; peer++) {
      const char* message = segment.incoming(peer, COUNT_BYTES);
      if (message) memcpy(&counts[peer], message, COUNT_BYTES);
      const bool is_sane = message && u64(counts[peer]) <= u64(segment.half_bytes);
      if (!is_sane || !segment.incoming(peer, COUNT_BYTES + counts[peer] * row_bytes)) return {};
    }
    counts[segment.place] = std::count(dest, dest + count, ranks[segment.place]);
    return counts;
  }

  // Fills the result of one column, given `arriving`.
  void unpack(const Segment& segment, const std::vector<i64>& counts, size_t column,
              char* end) const {
    const auto [data, bytes] = columns[column];
    i64 earlier = 0;
    for (size_t k = 0; k < column; k++) earlier += columns[k].row_bytes;
    for (int peer = 0; peer < segment.size; peer++) {
      if (peer != segment.place) {
        const char* rows = segment.incoming(peer, 0) + COUNT_BYTES + counts[peer] * earlier;
        append(end, rows, counts[peer] * bytes);
        continue;
      }
      for (i64 row = 0, left = counts[peer]; row < count && left; row++) {
        const i64 first = row;  // of a run of rows that stay
        while (row < count && left && dest[row] == ranks[peer]) row++, left--;
        append(end, data + first * bytes, (row - first) * bytes);
      }
    }
  }

 private:
  enum { COUNT_BYTES = sizeof(i64) };

  static void append(char*& end, const char* from, i64 bytes) {
    memcpy(end, from, bytes);
    end += bytes;
  }
};
