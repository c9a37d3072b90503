// What runtime.cpp and a compiled kernel know of each other.

#include <stddef.h>

struct Index {
  unsigned x, y, z;
};

// The runtime sets these for each thread of a launch. Only one thread runs at a time.
extern "C" Index gridDim, blockDim, blockIdx, threadIdx;
extern "C" void __syncthreads();

enum Threads {
  IN_TURN,      // each runs to its end before the next begins
  INTERLEAVED,  // the kernel calls __syncthreads, so each has a stack of its own
  ONLY_ONE,     // the kernel loops over the whole grid, so one thread can do it all
};

struct Kernel {
  void (*run_thread)(void** arguments);
  Threads threads;
  int argument_count;
  size_t argument_bytes[64];
};
