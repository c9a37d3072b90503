// The table of an all-to-all of two contiguous arrays, made straight from their split sizes.
// Those may change with every call, and binding them by way of Python takes ten times the call.
#pragma once

#include "binding.h"

// Condenses a message's sender, receiver and shape, for the balance of a Check.
struct Digest {
  u64 value = 0;

  void add(i64 number) {
    value = (value + number + 1) * 0x9e3779b97f4a7c15;
    value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
    value ^= value >> 32;
  }
};

struct Splits {
  const Buffer& array;
  std::vector<i64> rows;  // for each member of the group; empty unless they make up the array

  Splits(const Buffer& array, PyObject* sizes, i64 count) : array(array) {
    i64 left = array.shape[0];
    if (sizes == Py_None && left % count == 0) rows.assign(count, left / count);
    if (!PyTuple_CheckExact(sizes) || PyTuple_GET_SIZE(sizes) != count) return;
    rows.reserve(count);
    for (PyObject* size : Items(sizes)) {
      const bool is_integer = PyLong_CheckExact(size) || PyArray_IsScalar(size, Integer);
      const i64 number = is_integer ? PyNumber_AsSsize_t(size, nullptr) : -1;
      if (number < 0 || number > left) break;
      rows.push_back(number), left -= number;
    }
    PyErr_Clear();  // NumPy's timedelta is an integer that has no index
    if (left || i64(rows.size()) != count) rows.clear();
  }

  u64 digest(int sender, int receiver, i64 member) const {
    Digest digest;
    for (i64 number : {i64(sender), i64(receiver), rows[member]}) digest.add(number);
    for (size_t axis = 1; axis < array.shape.size(); axis++) digest.add(array.shape[axis]);
    return digest.value;
  }
};

// Adds the round, and returns false if it cannot be one. `places` are those of the members.
inline bool add_all_to_all(Table& table, const Splits& input, const Splits& output,
                           const Items& places, const Segment& segment, u64& balance) {
  if (input.rows.empty() || output.rows.empty()) return false;
  const auto bytes_of = [](const Splits& splits, i64 member) {
    const i64 rows = splits.rows[member];
    return rows ? splits.array.high / splits.array.shape[0] * rows : 0;
  };
  Round& round = table.rounds.emplace_back();
  round.has_barrier = true;
  i64 read = 0, written = 0, used = 0;
  for (i64 member = 0; member < places.size; member++) {
    const i64 sent = bytes_of(input, member), received = bytes_of(output, member);
    require(u64(integer(places[member])) < u64(segment.size), "a peer is outside the segment");
    const int peer = integer(places[member]), from = input.array.base, to = output.array.base;
    if (peer == segment.place) {
      if (input.rows[member] != output.rows[member]) return false;
      if (sent) round.local.push_back(Box::of_bytes(sent, to, written, from, read));
    } else {
      if (std::max(used + sent, received) > segment.half_bytes) return false;
      const int message = table.bases++;
      round.sends.push_back({peer, used, sent, OUTGOING});
      round.receives.push_back({peer, 0, received, message});
      if (sent) round.pack.push_back(Box::of_bytes(sent, OUTGOING, used, from, read));
      if (received) round.unpack.push_back(Box::of_bytes(received, to, written, message, 0));
      balance += input.digest(segment.place, peer, member);
      balance -= output.digest(peer, segment.place, member);
      used = (used + sent + 63) / 64 * 64;
    }
    read += sent, written += received;
  }
  return true;
}
