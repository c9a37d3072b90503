// All that depends on the processor or on the operating system. Each part has a plain version.
#pragma once

#include <sched.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstring>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif
#if defined(__x86_64__) && defined(__GNUC__) && !defined(HPCSHARD_PLAIN)
#define HAS_X86_VERSIONS
#include <immintrin.h>
#endif

using std::fma;
#define __device__
#include "../values.h"

#define INLINE inline __attribute__((always_inline))

// Goes before a loop whose arrays are either the same or apart.
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#ifdef HAS_X86_VERSIONS

inline bool has_avx2() {
  static const bool has = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  return has;
}

template <class Loop, class... Args>
__attribute__((target("avx2,fma"))) void with_avx2(Args... args) {
  Loop::run(args...);
}

__attribute__((target("avx2"))) inline void stream_lines(char* to, const char* from, i64 bytes) {
  for (i64 at = 0; at < bytes; at += 32)
    _mm256_stream_si256((__m256i*)(to + at), _mm256_loadu_si256((const __m256i*)(from + at)));
}

#endif

// Returns the best build of Loop::run for this processor.
template <class Loop, class... Args>
auto vectorised() -> void (*)(Args...) {
#ifdef HAS_X86_VERSIONS
  if (has_avx2()) return with_avx2<Loop, Args...>;
#endif
  return [](Args... args) { Loop::run(args...); };
}

// Copies past the cache, which saves reading the target first. end_streaming() has to follow.
inline void copy_streaming(char* to, const char* from, i64 bytes) {
#ifdef HAS_X86_VERSIONS
  const i64 head = -uintptr_t(to) % 64, body = (bytes - head) / 64 * 64;
  if (body >= 256 && has_avx2()) {
    if (head) memcpy(to, from, head);
    stream_lines(to + head, from + head, body);
    to += head + body, from += head + body, bytes -= head + body;
  }
#endif
  if (bytes) memcpy(to, from, bytes);
}

inline void end_streaming() {
#ifdef HAS_X86_VERSIONS
  _mm_sfence();
#endif
}

inline void pause_briefly() {
#ifdef HAS_X86_VERSIONS
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

#ifdef __linux__

inline int current_cpu() { return sched_getcpu(); }

// Sleeps for less than a second, unless the word differs from `seen` or another process wakes it.
inline void sleep_on(std::atomic<u32>& word, u32 seen, double seconds) {
  const timespec limit = {0, long(1e9 * std::min(seconds, 0.5))};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &limit, nullptr, 0);
}

inline void wake_all_on(std::atomic<u32>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Older C libraries, which conda-forge builds for, lack memfd_create(). 1 is MFD_CLOEXEC.
inline int create_memory_file(const char* name) { return syscall(SYS_memfd_create, name, 1); }

#else

inline int current_cpu() { return 0; }
inline void sleep_on(std::atomic<u32>&, u32, double) { sched_yield(); }
inline void wake_all_on(std::atomic<u32>&) {}
inline int create_memory_file(const char*) { return errno = ENOSYS, -1; }

#endif
