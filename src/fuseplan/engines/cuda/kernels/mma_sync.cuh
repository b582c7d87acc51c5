// A warp's MMA. Whatever the type, M is 16, N is 8, and K is 32 bytes.

#define MMA(shape_and_types, kind)                                              \
  asm("mma.sync.aligned." shape_and_types                                       \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
      : kind(accum[0]), kind(accum[1]), kind(accum[2]), kind(accum[3])          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[half]), "r"(b[half + 2]))

// Adds a times the first or second 8 columns of b.
template <class T, class Registers>
DEV void mma_sync(Wide<T>* accum, const Registers& a, const Registers& b, int half) {
  if constexpr (is_same<T, f16>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (is_same<T, bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (is_same<T, float>) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  else if constexpr (is_same<T, i8>) MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  else if constexpr (is_same<T, u8>) MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
  else if constexpr (__CUDA_ARCH__ >= 900) {
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(accum[0]), "+d"(accum[1]), "+d"(accum[2]), "+d"(accum[3])
        : "d"(a[0]), "d"(a[1]), "d"(b[half]));
  } else {
    UNROLL for (int i = 0; i < 2; ++i) {
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+d"(accum[2 * i]), "+d"(accum[2 * i + 1]) : "d"(a[i]), "d"(b[half]));
    }
  }
}
