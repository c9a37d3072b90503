// As much of CUDA C++ as g++ needs to compile hpcshard's kernels and CuPy's for the host.

#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>
#include <utility>

#include "launch.h"

#define __CUDACC_VER_MAJOR__ 12
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __constant__
#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __host__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

// CUDA has min and max for any two numbers. For floats they are fmin and fmax.
template <class A, class B>
using Number = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>,
                                std::common_type_t<A, B>>;
template <class A, class B>
Number<A, B> min(A a, B b) { return a < b || b != b ? a : b; }
template <class A, class B>
Number<A, B> max(A a, B b) { return a > b || b != b ? a : b; }

// Describes a __global__ function to the runtime, which gets its arguments as a list of addresses.
template <auto FUNCTION>
struct Entry;

template <class... Arguments, void (*FUNCTION)(Arguments...)>
struct Entry<FUNCTION> {
  template <size_t... K>
  static void call(void** arguments, std::index_sequence<K...>) {
    FUNCTION(*(std::remove_reference_t<Arguments>*)arguments[K]...);
  }
  static void run_thread(void** arguments) {
    call(arguments, std::index_sequence_for<Arguments...>());
  }
  static constexpr Kernel kernel(Threads threads) {
    return {run_thread, threads, sizeof...(Arguments), {sizeof(Arguments)...}};
  }
};
