// Pointwise work on rows that are no whole vectors. A thread takes WIDTH elements of the last two
// axes as one, so its run may pass from row to row. An operand that jumps there is STRIDED.

template <bool STAYS_IN_ROW> struct Run {
  static constexpr int COUNT = WIDTH, ACROSS = RANK - 1;

  const FastDivmod& columns;
  Array<Index, RANK> at;

  template <class X> DEV Array<typename X::Value, COUNT> load(const X& x) const {
    if constexpr (X::MODE != STRIDED) return read<WIDTH>(x, x.offset(at), ACROSS);
    if constexpr (STAYS_IN_ROW) {
      Array<typename X::Value, COUNT> values;
      read_run<WIDTH, false>(x.base + x.offset(at), x.step(ACROSS), WIDTH, values.items);
      return values;
    }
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
  const FastDivmod& columns = p.sizes[RANK - 1];
  const auto at = unflatten(thread * WIDTH, p.sizes);
  const bool stays = at[RANK - 1] + WIDTH <= Index(columns.divisor);
  if (__all_sync(__activemask(), stays)) evaluate(p, Run<true>{columns, at});
  else evaluate(p, Run<false>{columns, at});
}
