// Pooling and depthwise convolution. A thread folds the taps of a patch of outputs: RUN points
// along each window, by WIDTH along the last axis. Overlapping windows read the same addresses,
// and the compiler loads those once.
//
// Operand strides run over AXES output axes, then WINDOWS source coordinates, then WINDOWS taps.
// If WIDTH > 1, no window slides along the last output axis. A TURNS entry of 0 means "many":
// that count comes with the call. With TRANSPOSE, an output folds the positions that cover it.

// Unlike `?:`, this never becomes a branch that the compiler could move a shared load into.
#define CHOOSE(T, BITS, REGISTER)                                                      \
  DEV T choose(bool first, T a, T b) {                                                 \
    asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.b" #BITS " %0, %0, %1, p; }"       \
        : "+" #REGISTER(a) : #REGISTER(b), "r"(int(first)));                           \
    return a;                                                                          \
  }
CHOOSE(int, 32, r) CHOOSE(float, 32, f) CHOOSE(i64, 64, l) CHOOSE(double, 64, d)

// The states of one point. A copy of a whole patch's would go through local memory, byte by byte.
template <class State> struct PointStates {
  int first;
  State items[WIDTH];

  DEV State& operator[](int owner) { return items[owner - first]; }
};

struct Point {
  Array<Index, AXES> at;     // past the edge, the last point's
  Array<int, WINDOWS> shift;  // from the patch's corner
  bool exists;
};

struct Tap {
  static constexpr int INNER = WIDTH;

  Point point;
  int first;  // of the point's elements, among the patch's
  Array<Index, WINDOWS> source, number;
  bool inside;

  DEV int owner(int i) const { return first + i; }

  template <class X> DEV auto load(const X& x, Empty) const {
    const Index offset = x.offset(source, AXES) + x.offset(number, AXES + WINDOWS);
    return read<WIDTH>(x, x.offset(point.at) + offset, AXES - 1);
  }
};

struct Patch {
  static constexpr int COUNT = POINTS * WIDTH;

  const Params& p;
  Array<Index, AXES> numbers;  // of this patch, along each axis

  // Places a point along windows W and on, which `flat` numbers it by.
  template <int W = 0> DEV Point locate(int flat, Point point) const {
    if constexpr (W < WINDOWS) {
      constexpr int ALONG = AXIS[W], LENGTH = RUN[W];
      const Index wanted = numbers[ALONG] * LENGTH + flat % LENGTH;
      const bool exists = flat % LENGTH == 0 || wanted < Index(p.edges[W]);
      point.at[ALONG] = exists ? wanted : Index(p.edges[W]) - 1;
      point.shift[W] = flat % LENGTH;
      point.exists &= exists;
      return locate<W + 1>(flat / LENGTH, point);
    } else {
      point.at[AXES - 1] *= WIDTH;
      return point;
    }
  }

  DEV Point point(int flat) const { return locate(flat, {numbers, {}, true}); }

  template <class X> DEV auto load(const X& x) const {
    Array<typename X::Value, COUNT> values;
    UNROLL for (int n = 0; n < POINTS; ++n) {
      const auto run = read<WIDTH>(x, x.offset(point(n).at), AXES - 1);
      UNROLL for (int i = 0; i < WIDTH; ++i) values[n * WIDTH + i] = run[i];
    }
    return values;
  }

  template <class X>
  DEV void store(const X& x, const Array<typename X::Value, COUNT>& values) const {
    UNROLL for (int n = 0; n < POINTS; ++n) {
      if (point(n).exists) write<WIDTH>(x, x.offset(point(n).at), AXES - 1, &values[n * WIDTH]);
    }
  }

  template <class X> DEV Empty keep(const X&) const { return {}; }

  template <class State, class Body> DEV States<State, COUNT> sweep(Body body) const {
    States<State, COUNT> total;
    UNROLL for (int n = 0; n < POINTS; ++n) {
      fold<0>(Tap{point(n), n * WIDTH, {}, {}, true}, total, body);
    }
    return total;
  }

  // The tap that turn `turn` of window W visits.
  template <int W> DEV Tap advance(Tap tap, Index turn) const {
    constexpr Index STEP = STRIDE[W], GAP = DILATION[W], LENGTH = RUN[W];
    constexpr int ALONG = AXIS[W];
    const Index before = p.before[W];
    const int shift = tap.point.shift[W];
    Index source, number = turn;
    if constexpr (!TRANSPOSE) {
      source = (numbers[ALONG] * LENGTH * STEP - before) + (shift * STEP + turn * GAP);
    } else if constexpr (LENGTH > 1) {
      // The patch is a whole number of strides, so the taps that land are known when compiling.
      constexpr Index FIRST = PHASE[W], LAST = TAPS[W];
      number = (FIRST + shift) % STEP + turn * STEP;
      source = (numbers[ALONG] * (LENGTH / STEP) + before / STEP) + ((FIRST + shift) / STEP - turn);
      tap.inside &= number < LAST;
    } else {
      // Without dilation only every STEP-th tap can land on a position, so those alone get a turn.
      const Index padded = numbers[ALONG] + before;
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

  template <int W, class State, class Body>
  DEV void fold(const Tap& tap, States<State, COUNT>& total, Body& body) const {
    if constexpr (W == WINDOWS) {
      // A tap in the padding reads a real element and is then discarded: no load waits on a branch.
      const auto copy = [](auto& own, auto other) { own = other; };
      const auto keep = [&](auto& own, auto other) { own = choose(tap.inside, other, own); };
      PointStates<State> next{tap.first};
      UNROLL for (int i = tap.first; i < tap.first + WIDTH; ++i) next[i].zip(total[i], copy);
      body(tap, next);
      UNROLL for (int i = tap.first; i < tap.first + WIDTH; ++i) total[i].zip(next[i], keep);
    } else if constexpr (TURNS[W] > 0) {
      constexpr int LAST = TURNS[W];
      UNROLL for (int turn = 0; turn < LAST; ++turn) {
        fold<W + 1>(advance<W>(tap, turn), total, body);
      }
    } else {
      fold_block<W, LEAP[W]>(tap, 0, Index(p.turns[W]), total, body);
    }
  }

  // These turns of window W, folded on their own, which keeps a large window accurate.
  template <int W, Index STEP, class Total, class Body>
  DEV void fold_block(const Tap& tap, Index begin, Index end, Total& total, Body& body) const {
    Total block;
    if constexpr (STEP == 1) {
      _Pragma("unroll 2") for (Index turn = begin; turn < end; ++turn) {
        fold<W + 1>(advance<W>(tap, turn), block, body);
      }
    } else {
      ROLLED for (Index turn = begin; turn < end; turn += STEP) {
        fold_block<W, STEP / BLOCK>(tap, turn, math::min(turn + STEP, end), block, body);
      }
    }
    total.merge(block);
  }
};

extern "C" __global__ __launch_bounds__(THREADS)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  grid_dependency_sync(independent_blocks);
  const Index thread = Index(blockIdx.x) * THREADS + threadIdx.x;
  if (thread < Index(p.threads)) evaluate(p, Patch{p, unflatten(thread, p.patches)});
}
