// Weights of 4 or 8 bits, which become 16-bit floats in registers only.
//
// A weight is made from its CODE, and from scales and the like that are the same along a SPAN of K.
// If it is SCALED, or AFFINE with an offset too, those are applied to a span's sums of codes. Any
// other is a FORMULA of its code. FLIP is the bit, if any, that makes a code two's complement.

enum Weights { PLAIN, SCALED, AFFINE, FORMULA };
enum Code { INT4, FP4, INT8, E4M3, E5M2 };

constexpr int BITS = CODE == INT4 || CODE == FP4 ? 4 : 8, PAIRS = 16 / BITS;
constexpr bool IS_F16 = is_same<Stored, f16>;
constexpr u32 BOTH = 0x10001, ONES = (IS_F16 ? 0x3C00 : 0x3F80) * BOTH, SIGNS = 0x8000 * BOTH;
constexpr u32 UNITS = (IS_F16 ? 0x6400 : 0x4300) * BOTH;  // the floats whose last place is 1
constexpr bool HAS_FACTORS = WEIGHTS == SCALED || WEIGHTS == AFFINE;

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

// Two codes, from the lowest bits of each half of a word. An integer's bits go under an exponent
// that gives them their worth, which is then taken off. That is exact, and takes no conversion.
DEV u32 decode_pair(u32 spread) {
  if constexpr (CODE == INT4 || (CODE == INT8 && IS_F16)) {
    constexpr u32 TOP = 1 << BITS - 1;
    const u32 raised = and_xor(spread, (2 * TOP - 1) * BOTH, UNITS | (TOP ^ FLIP) * BOTH);
    return fma_pair(raised, ONES, UNITS | TOP * BOTH | SIGNS);
  } else if constexpr (CODE == INT8) {
    // The top bit counts as -128. It moves a bfloat16's exponent, which is worth just that.
    const u32 top = and_xor(spread, 128 * BOTH, UNITS | FLIP * BOTH | SIGNS);
    return fma_pair(and_xor(spread, 127 * BOTH, UNITS), ONES, top);
  } else if constexpr (CODE == FP4) {
    // As the lowest bits of an exponent, they give a tiny multiple, subnormal numbers included.
    const u32 size = (spread & 7 * BOTH) << (IS_F16 ? 9 : 6);
    return fma_pair(and_xor(spread << 12, SIGNS, size), (IS_F16 ? 0x7400 : 0x7E80) * BOTH, SIGNS);
  } else {
#if __CUDA_ARCH__ >= 900
    const u16 bytes = __byte_perm(spread, 0, 0x20);
    u32 pair;
    if constexpr (CODE == E4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    return IS_F16 ? pair : pack_pair<Stored>(unpack<f16>(pair, 0), unpack<f16>(pair, 1));
#else
    using Byte = Either<CODE == E4M3, e4m3, e5m2>;
    return pack_pair<Stored>(decode_fp8<Byte>(u8(spread)), decode_fp8<Byte>(u8(spread >> 16)));
#endif
  }
}

// A row's weights along one span: the site of a formula. What lies past an edge repeats the last.
template <int COUNT_> struct Span {
  static constexpr int COUNT = COUNT_;

  Array<Index, ROW_AXES> row;
  Array<Index, K_AXES> group;

  DEV Span(const Params& p, Index number, Index k)
      : row(unflatten(math::min(number, Index(p.weight_rows) - 1), p.row_axes)),
        group(unflatten(p.group.divide(math::min(k, Index(p.k) - 1)), p.k_axes)) {}

  template <class X> DEV Array<typename X::Value, COUNT> load(const X& x) const {
    const auto value = read_one(x.base + (x.offset(row) + x.offset(group, ROW_AXES)));
    Array<typename X::Value, COUNT> values;
    UNROLL for (auto& each : values.items) each = value;
    return values;
  }
};

// Those of one row and span.
struct Factors {
  float scale, offset;

  DEV void fetch(const Params& p, Index row, Index k) {
    if (!HAS_FACTORS) return;
    const Span<1> span(p, row, k);
    scale = weight_at(p, span)[0], offset = offset_at(p, span)[0];
  }

  DEV Factors of_lane(int lane) const {
    return {__shfl_sync(~0u, scale, lane), WEIGHTS == AFFINE ? __shfl_sync(~0u, offset, lane) : 0};
  }

  // `sum` is that of the codes times x, and `x_sum` that of x alone.
  DEV float added(float total, float sum, float x_sum) const {
    total = fmaf(sum, scale, total);
    return WEIGHTS == AFFINE ? fmaf(x_sum, offset, total) : total;
  }
};

DEV Pairs by_formula(const Params& p, Pairs pairs, Index row, Index k) {
  if (WEIGHTS != FORMULA) return pairs;
  float codes[2 * PAIRS];
  UNROLL for (int i = 0; i < 2 * PAIRS; ++i) codes[i] = unpack<Stored>(pairs[i / 2], i % 2);
  const auto made = weight_at(p, Span<2 * PAIRS>(p, row, k), codes);
  UNROLL for (int i = 0; i < PAIRS; ++i) pairs[i] = pack_pair<Stored>(made[2 * i], made[2 * i + 1]);
  return pairs;
}
