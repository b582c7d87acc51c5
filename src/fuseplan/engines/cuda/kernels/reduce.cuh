// Reductions, and whole rows of them such as norms and softmax. LANES threads share a row.
//
// ALONG_ROWS: a thread's vector of WIDTH elements lies in one row, and its lanes are neighbours.
// Otherwise a vector spans WIDTH rows, and neighbouring threads take the next rows.
// With CHUNKS > 0, a row is at most CHUNKS vectors a lane, and stays in registers between sweeps.
// With SPLIT, the first kept axis numbers the splits of a row, each `span` positions long.

constexpr int VECTOR_AXIS = ALONG_ROWS ? RANK - 1 : KEPT - 1;
constexpr int ROW_THREADS = THREADS / LANES;
constexpr int LANE_STEP = ALONG_ROWS ? 1 : ROW_THREADS;  // between the lanes of one row
// Sums stay accurate because positions are summed in blocks. If a lane's share may be LONG, blocks
// are summed in batches too, which costs registers.
constexpr int BLOCKED = 32, BATCHED = 64;

template <class T> DEV T shuffle_xor(const T& value, int distance) {
  u32 words[(sizeof(T) + 3) / 4];
  memcpy(words, &value, sizeof(T));
  UNROLL for (u32& word : words) word = __shfl_xor_sync(~0u, word, distance);
  T other;
  memcpy(&other, words, sizeof(T));
  return other;
}

// Gives each lane of a row the merged state of all, in a fixed order.
template <class States> DEV void merge_lanes(States& states) {
  constexpr int SPAN = LANE_STEP * LANES;
  UNROLL for (int distance = LANE_STEP; distance < math::min(32, SPAN); distance *= 2) {
    states.merge(shuffle_xor(states, distance));
  }
  if constexpr (LANES > 1 && SPAN > 32) {
    extern __shared__ __align__(16) char shared[];
    States* all = reinterpret_cast<States*>(shared);
    constexpr int SHARERS = ALONG_ROWS ? 32 : 1;  // threads that already agree use one entry
    constexpr int APART = math::max(LANE_STEP, 32);
    __syncthreads();
    if (threadIdx.x % SHARERS == 0) all[threadIdx.x / SHARERS] = states;
    __syncthreads();
    const int first = threadIdx.x / SPAN * SPAN + threadIdx.x % APART;
    states = all[first / SHARERS];
    UNROLL for (int next = APART; next < SPAN; next += APART) {
      states.merge(all[(first + next) / SHARERS]);
    }
  }
}

// One vector of a sweep.
struct Spot {
  Array<Index, KEPT> row;
  Array<Index, RANK - KEPT> at;
  int chunk;
  bool may_write;

  DEV int owner(int i) const { return ALONG_ROWS ? 0 : i; }

  template <class X> DEV Index offset(const X& x) const {
    return x.offset(row) + x.offset(at, KEPT);
  }

  template <class X> DEV auto load(const X& x, Empty) const {
    return read<WIDTH>(x, offset(x), VECTOR_AXIS);
  }

  template <class X, class Kept> DEV auto load(const X&, const Kept& kept) const {
    return kept[chunk];
  }

  template <class X>
  DEV void store(const X& x, const Array<typename X::Value, WIDTH>& values) const {
    if (may_write) write<WIDTH>(x, offset(x), VECTOR_AXIS, values.items);
  }
};

struct Row {
  static constexpr int COUNT = ALONG_ROWS ? 1 : WIDTH, INNER = WIDTH;

  const Params& p;
  Array<Index, KEPT> at;
  Index begin, end;  // this lane's first position, and the row's end
  bool exists, leads;

  template <class X> DEV auto load(const X& x) const {
    return read<COUNT>(x, x.offset(at), VECTOR_AXIS);
  }

  template <class X>
  DEV void store(const X& x, const Array<typename X::Value, COUNT>& values) const {
    if (exists && leads) write<COUNT>(x, x.offset(at), VECTOR_AXIS, values.items);
  }

  DEV Spot spot(Index flat, int chunk = 0) const {
    Spot found{at, unflatten(flat, p.reduced), chunk, exists};
    if constexpr (ALONG_ROWS) found.at[RANK - KEPT - 1] *= WIDTH;
    return found;
  }

  // Reads an operand's whole row now, if it fits in registers and no other row shares it.
  template <class X> DEV auto keep(const X& x) const {
    if constexpr (CHUNKS > 0 && X::moves(0, KEPT)) {
      Array<Array<typename X::Value, WIDTH>, CHUNKS> kept;
      UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        kept[chunk] = spot(math::min(begin + chunk * LANES, end - 1)).load(x, Empty{});
      }
      return kept;
    } else {
      return Empty{};
    }
  }

  // Folds this lane's next block of positions, and moves past it.
  template <class State, class Body> DEV States<State, COUNT> block(Index& next, Body body) const {
    States<State, COUNT> folded;
    const Index stop = math::min(next + BLOCKED * LANES, end);
    ROLLED for (; next + (IN_FLIGHT - 1) * LANES < stop; next += IN_FLIGHT * LANES) {
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) body(spot(next + i * LANES), folded);
    }
    ROLLED for (; next < stop; next += LANES) body(spot(next), folded);
    return folded;
  }

  template <class State, class Body> DEV States<State, COUNT> sweep(Body body) const {
    States<State, COUNT> total;
    if constexpr (CHUNKS > 0) {
      UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        if (begin + chunk * LANES < end) body(spot(begin + chunk * LANES, chunk), total);
      }
    } else if constexpr (!LONG) {
      ROLLED for (Index next = begin; next < end;) total.merge(block<State>(next, body));
    } else {
      ROLLED for (Index next = begin; next < end;) {
        States<State, COUNT> batch;
        ROLLED for (int i = 0; i < BATCHED && next < end; ++i) {
          batch.merge(block<State>(next, body));
        }
        total.merge(batch);
      }
    }
    if constexpr (State::FOLDS > 0) merge_lanes(total);
    return total;
  }
};

extern "C" __global__ __launch_bounds__(THREADS) void kernel(const __grid_constant__ Params p) {
  grid_dependency_sync();
  const int lane = ALONG_ROWS ? threadIdx.x % LANES : threadIdx.x / ROW_THREADS;
  const int place = ALONG_ROWS ? threadIdx.x / LANES : threadIdx.x % ROW_THREADS;
  const Index row = Index(blockIdx.x) * ROW_THREADS + place;

  // A thread past the last row repeats it without writing, so that it reaches every barrier.
  Array<Index, KEPT> at = unflatten(math::min(row, Index(p.rows) - 1), p.kept);
  const Index begin = SPLIT ? at[0] * Index(p.span) : 0;
  const Index end = math::min(begin + Index(p.span), Index(p.length));
  at[KEPT - 1] *= Row::COUNT;
  evaluate(p, Row{p, at, begin + lane, end, row < Index(p.rows), lane == 0});
}
