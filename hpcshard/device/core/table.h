// A table: rounds of box operations, with barriers between them. It knows nothing of Python.
#pragma once

#include <deque>

#include "box.h"
#include "segment.h"

// What a run returns, unless it is waiting at a barrier. Then it returns where to go on.
enum Status { DONE = 0, MISFIT = -1, BUSY = -2, DISAGREE = -3, STOPPED = -4 };

struct Message {
  int peer;  // its place in the segment
  i64 offset, bytes;
  int base;  // that of the views into it
};

struct Round {
  std::vector<Box> pack, local, unpack;
  bool has_barrier = false;
  std::vector<Message> sends, receives;
};

// A view's base is one of these, or a number that has been given to a buffer or to a message.
enum { OUTGOING, VALUES, FIRST_FREE_BASE };

struct Table {
  std::deque<Round> rounds;
  std::deque<Reducer> reducers;
  std::vector<char> values;  // of the fills
  size_t bases = FIRST_FREE_BASE;
  bool streams = false;

  // Runs from the start, or from where an earlier run was waiting. The barrier of the first round
  // compares `check`, if there is one, before any buffer is written.
  int run(char** base, Segment* segment, const Check* check, int position, Patience patience) {
    base[VALUES] = values.data();
    for (int number = std::max(position - 1, 0); number < int(rounds.size()); number++) {
      const Round& round = rounds[number];
      const bool exchanges = round.has_barrier && segment, checks = check && !number;
      if (number + 1 != position) {
        if (exchanges) base[OUTGOING] = segment->outgoing();
        run_boxes(round.pack, base);
        if (exchanges) {
          for (const Message& send : round.sends) segment->address(send.peer, send.offset);
          segment->enter(checks ? *check : Check{});
        }
        if (!checks) run_boxes(round.local, base);
      }
      if (exchanges) {
        // Ranks that have passed the check are known to be coming.
        const Patience now = {patience.seconds * (checks ? 1 : 10), patience.sleeps};
        if (!segment->pass(now)) return number + 1;
        if (checks && !segment->all_agree(*check)) return DISAGREE;
        if (checks && segment->flags & NO_DATA) return STOPPED;
        for (const Message& from : round.receives)
          if (!(base[from.base] = segment->incoming(from.peer, from.bytes))) return DISAGREE;
      }
      if (checks) run_boxes(round.local, base);
      run_boxes(round.unpack, base);
    }
    return DONE;
  }

  void run_boxes(const std::vector<Box>& boxes, char* const* base) const {
    for (const Box& box : boxes) box.run(base);
    if (streams) end_streaming();
  }
};
