// A shared segment: the memory through which the ranks of a group on one node exchange data.
//
// Each rank has two halves, which barriers use in turn. A rank writes its messages into one half
// and enters the barrier, and the others read them once they have passed it. Whoever writes into a
// half again has passed the barrier in between, so all have finished reading it.
#pragma once

#include <sys/mman.h>

#include "machine.h"

enum { NO_DATA = 1 };  // the flag of a rank that has written no messages

// What a rank shows at the barrier that checks a call.
struct Check {
  u64 hash[2];  // the top 16 bits of the second are flags
  u64 balance;  // those of all ranks add up to 0 if each message has the shape that is expected
};

// How a rank passes the time at a barrier.
struct Patience {
  double seconds;
  bool sleeps;  // rather than spins, to leave the core to others
};

class Segment {
 public:
  const int size, place;
  const i64 half_bytes;
  u32 barriers = 0;  // how many this rank has entered
  u32 flags = 0;     // those of all ranks at the last check

  static i64 bytes_for(int size, i64 half_bytes) {
    return headers_end(size) + 2 * size * pitch(half_bytes);
  }

  Segment(char* memory, int size, i64 half_bytes, int place, bool shares_cores)
      : size(size), place(place), half_bytes(half_bytes), memory_(memory),
        shares_cores_(shares_cores) {}
  ~Segment() { munmap(memory_, bytes_for(size, half_bytes)); }

  // The half that this rank is to write before its next barrier.
  char* outgoing() const { return half(place, barriers + 1); }

  void address(int reader, u32 offset) { offsets(place, barriers + 1)[reader] = offset; }

  // After a barrier: a peer's message to this rank, or null if there is no such message.
  char* incoming(int writer, i64 bytes) const {
    const i64 offset = offsets(writer, barriers)[place];
    return offset + bytes <= half_bytes ? half(writer, barriers) + offset : nullptr;
  }

  // Enters the next barrier. This rank's earlier writes become visible to those that pass it.
  void enter(const Check& check) {
    Header& own = header(place, ++barriers);
    own.check = check;
    own.cpu.store(cpu_ = current_cpu(), std::memory_order_relaxed);
    own.barriers.store(barriers);
    if (sleepers().load()) wake_all_on(own.barriers);
    passed_ = 0;
  }

  bool has_entered(int rank) const {
    return header(rank, barriers).barriers.load(std::memory_order_acquire) == barriers;
  }

  // Tells whether all ranks have entered the barrier in time.
  bool pass(Patience patience) {
    for (double started = 0; passed_ < size; passed_++)
      if (!has_entered(passed_) && !wait_for(passed_, patience, started)) return false;
    return true;
  }

  // After a barrier: tells whether all ranks have shown the same hash, and gathers their flags.
  bool all_agree(const Check& own) {
    u64 differences = 0, all_flags = 0, balance = 0;
    for (int rank = 0; rank < size; rank++) {
      const Check& other = rank == place ? own : header(rank, barriers).check;
      differences |= (other.hash[0] ^ own.hash[0]) | (other.hash[1] ^ own.hash[1]) << 16;
      all_flags |= other.hash[1] >> 48;
      balance += other.balance;
    }
    flags = all_flags | (balance ? NO_DATA : 0);
    return !differences;
  }

 private:
  struct Header {  // the offset of each rank's message follows it
    std::atomic<u32> barriers;
    std::atomic<int> cpu;
    Check check;
  };
  enum { LINE_PAIR = 128, SPINS = 32, YIELDS_BEFORE_SLEEP = 4 };
  static constexpr double SPIN_SECONDS = 1e-5;

  char* const memory_;
  const bool shares_cores_;
  int cpu_ = 0, passed_ = 0;

  static i64 rounded(i64 bytes, i64 unit) { return (bytes + unit - 1) / unit * unit; }
  static i64 header_bytes(int size) { return rounded(sizeof(Header) + 4 * size, LINE_PAIR); }
  static i64 headers_end(int size) {
    return rounded(LINE_PAIR + 2 * size * header_bytes(size), 4096);
  }
  // An odd number of cache lines between the ranks' halves spreads them over the cache.
  static i64 pitch(i64 half_bytes) { return rounded(half_bytes, 4096) + 320; }

  std::atomic<u32>& sleepers() const { return *(std::atomic<u32>*)memory_; }
  Header& header(int rank, u32 barrier) const {
    return *(Header*)(memory_ + LINE_PAIR + (barrier % 2 * size + rank) * header_bytes(size));
  }
  u32* offsets(int rank, u32 barrier) const { return (u32*)(&header(rank, barrier) + 1); }
  char* half(int rank, u32 barrier) const {
    return memory_ + headers_end(size) + (barrier % 2 * size + rank) * pitch(half_bytes);
  }

  // A rank that last ran on this core cannot come while this one spins. Yielding does not help it
  // either if it is in another of the scheduler's groups, as under MPICH. Sleeping does.
  bool wait_for(int rank, Patience patience, double& started) {
    bool is_crowded = shares_cores_;
    for (int turn = 0; patience.seconds > 0; turn++) {
      for (int spin = 0; spin < SPINS && !is_crowded; spin++) {
        pause_briefly();
        if (has_entered(rank)) return true;
      }
      is_crowded = is_crowded || header(rank, barriers - 1).cpu.load() == cpu_;
      const double time = now(), waited = time - (started = started ? started : time);
      if (waited > patience.seconds) break;
      if (is_crowded ? turn >= YIELDS_BEFORE_SLEEP : patience.sleeps && waited > SPIN_SECONDS) {
        sleepers()++;
        std::atomic<u32>& word = header(rank, barriers).barriers;
        if (const u32 seen = word.load(); seen != barriers)
          sleep_on(word, seen, patience.seconds - waited);
        sleepers()--;
      } else if (is_crowded || waited > SPIN_SECONDS) {
        sched_yield();
      }
      if (has_entered(rank)) return true;
    }
    return false;
  }
};
