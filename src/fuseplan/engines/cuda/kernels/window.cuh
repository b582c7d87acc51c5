// Pooling and depthwise convolution. Each thread folds the taps of WIDTH neighbouring outputs.
//
// Operand strides run over AXES output axes, then WINDOWS source coordinates, then WINDOWS taps.
// If WIDTH > 1, no window slides along the last output axis. A TURNS entry of 0 means "many":
// that count comes with the call. With TRANSPOSE, an output gathers the positions that cover it.

struct Tap {
  Array<Index, AXES> at;
  Array<Index, WINDOWS> source, number;
  bool inside;

  template <class X> DEV auto load(const X& x, Empty) const {
    const Index offset = x.offset(at) + x.offset(source, AXES) + x.offset(number, AXES + WINDOWS);
    return read<WIDTH>(x, offset, AXES - 1);
  }
};

struct Point {
  static constexpr int COUNT = WIDTH, INNER = WIDTH;

  const Params& p;
  Array<Index, AXES> at;

  template <class X> DEV auto load(const X& x) const { return read<WIDTH>(x, x.offset(at), AXES - 1); }

  template <class X> DEV void store(const X& x, const Array<typename X::Value, WIDTH>& values) const {
    write<WIDTH>(x, x.offset(at), AXES - 1, values.items);
  }

  template <class X> DEV Empty keep(const X&) const { return {}; }

  template <class State, class Body> DEV States<State, WIDTH> sweep(Body body) const {
    States<State, WIDTH> total;
    fold<0>(Tap{at, {}, {}, true}, total, body);
    return total;
  }

  // The tap that turn `turn` of window W visits.
  template <int W> DEV Tap advance(Tap tap, Index turn) const {
    constexpr Index STEP = STRIDE[W], GAP = DILATION[W];
    constexpr int ALONG = AXIS[W];
    Index source, number = turn;
    if constexpr (!TRANSPOSE) {
      source = at[ALONG] * STEP + turn * GAP - Index(p.before[W]);
    } else {
      // Without dilation only every STEP-th tap can land on a position, so those alone get a turn.
      const Index padded = at[ALONG] + Index(p.before[W]);
      if constexpr (GAP == 1) number = padded % STEP + turn * STEP;
      const Index start = padded - number * GAP;
      source = start / STEP;
      tap.inside &= start >= 0 && number < Index(p.taps[W]) && (GAP == 1 || start % STEP == 0);
    }
    const bool in_range = source >= 0 && source < Index(p.sources[W]);
    tap.inside &= in_range;
    tap.source[W] = in_range ? source : 0;
    tap.number[W] = number;
    return tap;
  }

  template <int W, class Total, class Body> DEV void fold(const Tap& tap, Total& total, Body& body) const {
    if constexpr (W == WINDOWS) {
      // A tap in the padding reads a real element and is then discarded: no load waits on a branch.
      Total next = total;
      body(tap, next);
      if (tap.inside) total = next;
    } else if constexpr (TURNS[W] > 0) {
      constexpr int LAST = TURNS[W];
      UNROLL for (int turn = 0; turn < LAST; ++turn) fold<W + 1>(advance<W>(tap, turn), total, body);
    } else {
      Total line;  // summed on its own, which keeps a large window accurate
      _Pragma("unroll 2") for (Index turn = 0; turn < Index(p.turns[W]); ++turn) {
        fold<W + 1>(advance<W>(tap, turn), line, body);
      }
      total.merge(line);
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS) void kernel(const __grid_constant__ Params p) {
  wait_for_earlier_kernels();
  const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x;
  if (thread >= Index(p.threads)) return;
  Array<Index, AXES> at = unflatten(thread, p.vectors);
  at[AXES - 1] *= WIDTH;
  evaluate(p, Point{p, at});
}
