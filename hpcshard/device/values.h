// How values are stored and combined, on the host and on a GPU. The compiled core includes this
// file, and it is put before boxes.cu and random.cu. NVRTC has no headers, so it includes none.

// Cards before Volta lack this hint that a kernel's argument needs no copy for each thread.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#undef __grid_constant__
#define __grid_constant__
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

enum { THREADS = 256 };

template <class To, class From>
__device__ To bits_as(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// Products and quotients are rounded in the same places as NumPy's vectorised loops round them.
template <class T>
struct Complex {
  T re, im;
  __device__ Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  __device__ Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
  template <class U> __device__ explicit operator Complex<U>() const { return {U(re), U(im)}; }
  __device__ Complex operator*(Complex z) const {
    return {fma(re, z.re, -(im * z.im)), fma(re, z.im, im * z.re)};
  }
  __device__ Complex operator/(u64 n) const {
    return {(re + im * T(0)) * (T(1) / n), (im - re * T(0)) * (T(1) / n)};
  }
};

struct Float8Tables {
  const float* decode;  // 256 entries
  const u8* encode;     // one for each value of the top 18 bits of a float
};

// A kind says how values are stored, and in which type they are combined.

template <class T, class W = T>
struct Plain {
  typedef T Stored;
  typedef W Wide;
  static __device__ W widen(T value, const Float8Tables&) { return value; }
  static __device__ T narrow(W value, const Float8Tables&) { return value; }
};

struct Half {
  typedef u16 Stored;
  typedef float Wide;
#ifdef __CUDA_ARCH__
  static __device__ float widen(u16 value, const Float8Tables&) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
  }
  static __device__ u16 narrow(float wide, const Float8Tables&) {
    u16 value;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(value) : "f"(wide));
    return value;
  }
#else
  // Few compilers have _Float16. These choose without branches, so that loops over them vectorise.
  static float widen(u16 value, const Float8Tables&) {
    const u32 sign = u32(value & 0x8000) << 16, rest = value & 0x7fff;
    const u32 normal = (rest << 13) + ((rest >= 0x7c00 ? 224u : 112u) << 23);
    const u32 subnormal = bits_as<u32>(float(int(rest)) * 0x1p-24f);
    return bits_as<float>(sign | (rest < 0x400 ? subnormal : normal));
  }
  static u16 narrow(float wide, const Float8Tables&) {
    const u32 sign = bits_as<u32>(wide) >> 16 & 0x8000, rest = bits_as<u32>(wide) & 0x7fffffff;
    const u32 normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    // Adding 0.5 rounds to a multiple of 2^-24, and leaves that multiple in the low bits.
    const u32 subnormal = bits_as<u32>(bits_as<float>(rest) + 0.5f) - 0x3f000000;
    const u32 not_finite = rest > 0x7f800000 ? 0x7e00 : 0x7c00;
    return sign | (rest >= 0x47800000 ? not_finite : rest < 0x38800000 ? subnormal : normal);
  }
#endif
};

struct Bfloat {
  typedef u16 Stored;
  typedef float Wide;
  static __device__ float widen(u16 value, const Float8Tables&) {
    return bits_as<float>(u32(value) << 16);
  }
  static __device__ u16 narrow(float wide, const Float8Tables&) {
    u32 bits = bits_as<u32>(wide);
    return wide != wide ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Float8 {
  typedef u8 Stored;
  typedef float Wide;
  static __device__ float widen(u8 value, const Float8Tables& tables) {
    return tables.decode[value];
  }
  static __device__ u8 narrow(float wide, const Float8Tables& tables) {
    u32 bits = bits_as<u32>(wide);  // the low 14 matter only as "some are set"
    return tables.encode[bits >> 14 | ((bits & 0x3fff) != 0)];
  }
};

// Converts to a kind's wide type. NumPy rounds a double to float16 only once. So this keeps in the
// last bit whether any were lost, which leaves the rounding to `narrow`.
template <class Kind>
struct Conversion {
  template <class From> static __device__ typename Kind::Wide of(From value) {
    return typename Kind::Wide(value);
  }
};
template <>
struct Conversion<Half> {
  static __device__ float of(double value) {
    const float nearest = float(value);
    const bool is_lower = nearest < value, is_higher = nearest > value;
    const bool is_further = value < 0 ? is_lower : is_higher;
    return bits_as<float>((bits_as<u32>(nearest) - is_further) | (is_lower || is_higher));
  }
};

// An op combines two wide values. As in NumPy, max and min keep a NaN.

struct Sum {
  template <class W> static __device__ W of(W a, W b) { return a + b; }
};
struct Difference {
  template <class W> static __device__ W of(W a, W b) { return a - b; }
};
struct Prod {
  template <class W> static __device__ W of(W a, W b) { return a * b; }
};
struct Max {
  template <class W> static __device__ W of(W a, W b) { return a != a || a > b ? a : b; }
};
struct Min {
  template <class W> static __device__ W of(W a, W b) { return a != a || a < b ? a : b; }
};
