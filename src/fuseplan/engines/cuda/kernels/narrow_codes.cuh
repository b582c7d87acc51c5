// Turns a word of narrow weights into pairs of 16-bit floats, exactly and with no conversion unit.
// An integer's bits are put under an exponent that gives them their worth, which is then taken off.
// FLIP is the bit, if any, that makes a stored integer one in two's complement.

enum Code { INT4, FP4, INT8, E4M3, E5M2 };

constexpr int BITS = CODE == INT4 || CODE == FP4 ? 4 : 8, PAIRS = 16 / BITS;
constexpr bool IS_F16 = is_same<Stored, f16>;
constexpr u32 BOTH = 0x10001, ONES = (IS_F16 ? 0x3C00 : 0x3F80) * BOTH, SIGNS = 0x8000 * BOTH;
constexpr u32 UNITS = (IS_F16 ? 0x6400 : 0x4300) * BOTH;  // the floats whose last place is 1

using Pairs = Array<u32, PAIRS>;

DEV u32 fma_pair(u32 a, u32 b, u32 c) {
  if constexpr (IS_F16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// With two constants, the compiler would make two instructions of it.
DEV u32 and_xor(u32 word, u32 mask, u32 flipped) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flipped));
  return word;
}

DEV u32 decode_nibbles(u32 word, int byte) {
  const u32 shifted = word >> 4;
  const u32 first = HIGH_FIRST ? shifted : word, second = HIGH_FIRST ? word : shifted;
  const u32 pair = __byte_perm(first, second, byte | (4 + byte) << 8);
  if constexpr (CODE == INT4) {
    const u32 raised = and_xor(pair, 15 * BOTH, UNITS | (8 ^ FLIP) * BOTH);
    return fma_pair(raised, ONES, UNITS | 8 * BOTH | SIGNS);
  } else {
    // As the lowest bits of an exponent, they give a tiny multiple, subnormal numbers included.
    const u32 size = (pair & 7 * BOTH) << (IS_F16 ? 9 : 6);
    return fma_pair(and_xor(pair << 12, SIGNS, size), (IS_F16 ? 0x7400 : 0x7E80) * BOTH, SIGNS);
  }
}

DEV u32 decode_bytes(u32 word, int half) {
  if constexpr (CODE == INT8) {
    // The top bit counts as -128. It moves a bfloat16's exponent, which is worth just that.
    const u32 pair = __byte_perm(word, 0, half ? 0x4342 : 0x4140);
    if (IS_F16) return fma_pair(pair ^ (UNITS | (128 ^ FLIP) * BOTH), ONES, UNITS | 128 * BOTH | SIGNS);
    const u32 top = and_xor(pair, 128 * BOTH, UNITS | FLIP * BOTH | SIGNS);
    return fma_pair(and_xor(pair, 127 * BOTH, UNITS), ONES, top);
  } else {
    const u16 bytes = word >> 16 * half;
#if __CUDA_ARCH__ >= 900
    u32 pair;
    if constexpr (CODE == E4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    return IS_F16 ? pair : pack_pair<Stored>(unpack<f16>(pair, 0), unpack<f16>(pair, 1));
#else
    using Byte = Either<CODE == E4M3, e4m3, e5m2>;
    return pack_pair<Stored>(decode_fp8<Byte>(u8(bytes)), decode_fp8<Byte>(bytes >> 8));
#endif
  }
}

DEV Pairs decode(u32 word) {
  Pairs pairs;
  UNROLL for (int i = 0; i < PAIRS; ++i) {
    pairs[i] = BITS == 4 ? decode_nibbles(word, i) : decode_bytes(word, i);
  }
  return pairs;
}
