// Pointwise work on rows that are no whole vectors. A thread takes WIDTH elements of the last two
// axes as one, so its run may pass from row to row. An operand that jumps there is STRIDED.

struct Run {
  static constexpr int COUNT = WIDTH, ACROSS = RANK - 1;

  const FastDivmod& columns;
  Array<Index, RANK> at;

  template <class X> DEV Array<typename X::Value, COUNT> load(const X& x) const {
    if constexpr (X::MODE != STRIDED) return read<WIDTH>(x, x.offset(at), ACROSS);
    const Index jump = x.step(ACROSS - 1) - Index(columns.divisor) * x.step(ACROSS);
    Array<typename X::Value, COUNT> values;
    UNROLL for (int i = 0; i < WIDTH; ++i) {
      const Index rows_passed = columns.divide(at[ACROSS] + i);
      values[i] = read_one(x.base + (x.offset(at) + i * x.step(ACROSS) + rows_passed * jump));
    }
    return values;
  }

  template <class X>
  DEV void store(const X& x, const Array<typename X::Value, COUNT>& values) const {
    write<WIDTH>(x, x.offset(at), ACROSS, values.items);
  }
};

DEV void run_block(const Params& p, u32 block) {
  const Index thread = Index(block) * THREADS + threadIdx.x;
  if (thread >= Index(p.threads)) return;
  evaluate(p, Run{p.sizes[RANK - 1], unflatten(thread * WIDTH, p.sizes)});
}
