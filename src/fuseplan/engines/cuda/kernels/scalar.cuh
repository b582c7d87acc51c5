// Types, and the primitives of the scalar language that C++ lacks.

#define DEV __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// Each structure that Python packs is held to its layout; see structs.py. The type comes last,
// since it may have commas. NVRTC 12 has no offsetof without headers, but has __INTADDR__.
#define ASSERT_MEMBER(member, offset, bytes, ...)                                    \
  static_assert(__INTADDR__(&((__VA_ARGS__*)0)->member) == offset &&                 \
                sizeof(__VA_ARGS__::member) == bytes,                                \
                "Python packs " #__VA_ARGS__ "::" #member " as " #bytes " bytes at " #offset)

// Only padding may follow the last member.
#define ASSERT_SIZE(bytes, ...)                                                      \
  static_assert(sizeof(__VA_ARGS__) - bytes < alignof(__VA_ARGS__),                  \
                "Python packs " #__VA_ARGS__ " as " #bytes " bytes")

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

// Stored types with no arithmetic of their own.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
struct e8m0 { u8 bits; };
struct flag { u8 bits; };
struct position { u8 bits; };  // never read: its address is its value

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T> constexpr bool is_fp8 = is_same<T, e4m3> || is_same<T, e5m2> || is_same<T, e8m0>;

// The type that holds a stored value in a register.
template <class T>
using Wide = Either<is_half<T> || is_fp8<T>, float,
             Either<is_same<T, flag>, bool,
             Either<is_same<T, position> || is_same<T, u32>, i64,
             Either<sizeof(T) <= 2, int, T>>>>;

struct Empty {};

template <class T, int N> struct Array {
  T items[N > 0 ? N : 1];
  DEV T& operator[](int i) { return items[i]; }
  DEV const T& operator[](int i) const { return items[i]; }
};

// CUDA's own min and max are not constexpr, and would win over these in the global namespace.
namespace math {
template <class T> DEV constexpr T min(T a, T b) { return a < b ? a : b; }
template <class T> DEV constexpr T max(T a, T b) { return a > b ? a : b; }
}

// Unlike fmaxf and fminf, these propagate NaN.
template <class T> DEV T maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> DEV T minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }

#if __CUDA_ARCH__ >= 800
DEV float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEV float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

DEV float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEV float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEV float approximate_rsqrt(float x) {
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// As exact as a division unless `a` is nearly subnormal (Brisebarre et al., 2004), with no branch.
DEV float divide_by_constant(float a, float b) {
  const float guess = __fmul_rn(a, 1 / b), rest = fmaf(guess, -b, a);
  return fabsf(rest) > 0 ? fmaf(rest, 1 / b, guess) : guess;  // which keeps infinity and -0
}

// Two floats, each rounded to 16 bits, in one word.
template <class T> DEV u32 pack_pair(float low, float high) {
  u32 word;
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
#else
  const auto rounded = [](float x) -> u32 {
    if constexpr (is_same<T, f16>) {
      u16 bits;
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
      return bits;
    } else {
      const u32 bits = __float_as_uint(x);
      return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
  };
  word = rounded(low) | rounded(high) << 16;
#endif
  return word;
}

// The low (0) or high (1) half of a word, as a float.
template <class T> DEV float unpack(u32 word, int half) {
  if constexpr (is_same<T, bf16>) {
    return __uint_as_float(half ? word & 0xFFFF0000 : word << 16);
  } else {
    u16 low, high;
    float value;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half ? high : low));
    return value;
  }
}

DEV float round_float16(float x) { return unpack<f16>(pack_pair<f16>(x, 0), 0); }
DEV float round_bfloat16(float x) { return __uint_as_float(pack_pair<bf16>(0, x)); }

// To nearest even. e4m3 saturates, e5m2 overflows to infinity, and e8m0 rounds as in PyTorch.
template <class T> DEV u8 encode_fp8(float x) {
  if constexpr (is_same<T, e8m0>) {
    const u32 size = __float_as_uint(x) & 0x7FFFFFFF;
    return x != x ? 0xFF : size <= 1 << 22 ? 0 : (size + (1 << 22)) >> 23;
#if __CUDA_ARCH__ >= 900
  } else if constexpr (is_same<T, e4m3>) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return u8(pair);
#endif
  } else {
    constexpr int DROPPED = is_same<T, e4m3> ? 20 : 21, LEAST = is_same<T, e4m3> ? -6 : -14;
    const float size = fminf(fabsf(x), is_same<T, e4m3> ? 448.0f : 65536.0f);
    const u32 bits = __float_as_uint(size), least_normal = (127 + LEAST) << 23;
    const u32 rebased = bits - least_normal + (1 << 23);
    const u32 normal = (rebased + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    // Adding this power of two makes the adder round to the type's finest step.
    const u32 power = least_normal + (DROPPED << 23);
    const u32 subnormal = __float_as_uint(size + __uint_as_float(power)) - power;
    const u32 magnitude = x != x ? 0x7F : bits < least_normal ? subnormal : normal;
    return magnitude | (__float_as_uint(x) >> 24 & 0x80);
  }
}

template <class T> DEV float decode_fp8(u8 byte) {
  const u32 bits = byte;
  if constexpr (is_same<T, e8m0>) {
    return __uint_as_float(bits << 23 | (bits == 0 || bits == 0xFF ? 1 << 22 : 0));
  } else if constexpr (is_same<T, e5m2>) {
    return unpack<f16>(bits << 8, 0);
  } else {
    // In a float16 its bits give 2^-8 times its value. Only NaN carries into the exponent's top.
    const u32 half = (bits & 0x7F) << 7;
    return unpack<f16>((bits & 0x80) << 8 | half | ((half + 0x80) & 0x4000), 0) * 256;
  }
}

DEV float round_float8_e4m3fn(float x) { return decode_fp8<e4m3>(encode_fp8<e4m3>(x)); }
DEV float round_float8_e5m2(float x) { return decode_fp8<e5m2>(encode_fp8<e5m2>(x)); }
DEV float round_float8_e8m0fnu(float x) { return decode_fp8<e8m0>(encode_fp8<e8m0>(x)); }

template <class T> DEV Wide<T> widen(T stored) {
  if constexpr (is_half<T>) return unpack<T>(stored.bits, 0);
  else if constexpr (is_fp8<T>) return decode_fp8<T>(stored.bits);
  else if constexpr (is_same<T, flag>) return stored.bits != 0;
  else return stored;
}

template <class T> DEV T narrow(Wide<T> value) {
  if constexpr (is_half<T>) return T{u16(pack_pair<T>(value, 0))};
  else if constexpr (is_fp8<T>) return T{encode_fp8<T>(value)};
  else return T{Either<is_same<T, flag>, u8, T>(value)};
}
