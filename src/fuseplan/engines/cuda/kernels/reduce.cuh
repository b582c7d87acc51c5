// Reductions, and whole rows of them such as norms and softmax. LANES threads share a row.
//
// ALONG_ROWS: a thread's vector of WIDTH elements lies in one row, and its lanes are neighbours.
// Otherwise a vector spans WIDTH rows, and neighbouring threads take the next rows.
// With CHUNKS > 0, a row is at most CHUNKS vectors a lane, and stays in registers between sweeps.
// With SPLIT, the first kept axis numbers the splits of a row, each `span` positions long.
// The blocks of a CLUSTER share one row, and its lanes are all their threads.
// A RAGGED row is no whole vectors: before its first aligned one, and after its last, lanes take
// single elements.
// With SUMS, a block goes through many rows, and sums so many values down each column.

constexpr int VECTOR_AXIS = ALONG_ROWS ? RANK - 1 : KEPT - 1;
constexpr int ROW_THREADS = THREADS / LANES;
constexpr int LANE_STEP = ALONG_ROWS ? 1 : ROW_THREADS;  // between the lanes of one row
// Sums stay accurate because positions are summed in blocks. If a lane's share may be LONG, blocks
// are summed in batches too, which costs registers.
constexpr int BLOCKED = 32, BATCHED = 64;
constexpr int ALL_LANES = LANES * CLUSTER;

using ColumnSums = Array<Array<Array<float, WIDTH>, CHUNKS>, SUMS>;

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

// The same for the blocks of a cluster. Each sends its state to all, so none must outlive another.
template <class States> DEV void merge_blocks(States& states) {
  __shared__ __align__(16) char room[CLUSTER * sizeof(States)];  // each sweep has its own
  States* received = reinterpret_cast<States*>(room);
  if (threadIdx.x < CLUSTER) in_block(received[blockIdx.x % CLUSTER], threadIdx.x) = states;
  cluster_arrive();
  cluster_wait();
  states = received[threadIdx.x % CLUSTER];
  UNROLL for (int distance = 1; distance < CLUSTER; distance *= 2) {
    states.merge(shuffle_xor(states, distance));
  }
}

// One vector of a sweep, or one element.
template <int N> struct SpotOf {
  static constexpr int INNER = N;

  Array<Index, KEPT> row;
  Array<Index, RANK - KEPT> at;
  int chunk;
  bool may_write;
  ColumnSums& sums;

  DEV int owner(int i) const { return ALONG_ROWS ? 0 : i; }

  template <class X> DEV Index offset(const X& x) const {
    return x.offset(row) + x.offset(at, KEPT);
  }

  template <class X> DEV auto load(const X& x, Empty) const {
    return read<N>(x, offset(x), VECTOR_AXIS);
  }

  template <class X, class Kept> DEV auto load(const X& x, const Kept& kept) const {
    if constexpr (N == WIDTH) return kept[chunk];
    else return load(x, Empty{});
  }

  template <class X>
  DEV void store(const X& x, const Array<typename X::Value, N>& values) const {
    if (may_write) write<N>(x, offset(x), VECTOR_AXIS, values.items);
  }

  DEV void add_to_sum(int part, const Array<float, WIDTH>& values) const {
    UNROLL for (int i = 0; i < WIDTH; ++i) sums[part][chunk][i] += may_write ? values[i] : 0;
  }
};

using Spot = SpotOf<WIDTH>;

struct Row {
  static constexpr int COUNT = ALONG_ROWS ? 1 : WIDTH;

  const Params& p;
  Array<Index, KEPT> at;
  Index begin, end;  // this lane's first position, and the row's end
  bool exists, leads;
  ColumnSums& sums;
  const Array<Index, KEPT>& upcoming;  // with SUMS, this thread's next row
  Index head;                          // the elements before its first vector

  template <class X> DEV auto load(const X& x) const {
    return read<COUNT>(x, x.offset(at), VECTOR_AXIS);
  }

  template <class X>
  DEV void store(const X& x, const Array<typename X::Value, COUNT>& values) const {
    if (exists && leads) write<COUNT>(x, x.offset(at), VECTOR_AXIS, values.items);
  }

  DEV Spot spot(Index flat, int chunk = 0) const {
    Spot found{at, unflatten(flat, p.reduced), chunk, exists, sums};
    if constexpr (ALONG_ROWS) found.at[RANK - KEPT - 1] = found.at[RANK - KEPT - 1] * WIDTH + head;
    return found;
  }

  // Reads an operand's whole row now, if it fits in registers and no other row shares it.
  template <class X> DEV auto keep(const X& x) const {
    if constexpr (CHUNKS > 0 && X::moves(0, KEPT)) {
      Array<Array<typename X::Value, WIDTH>, CHUNKS> kept;
      UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        Spot each = spot(math::min(begin + chunk * ALL_LANES, end - 1));
        kept[chunk] = each.load(x, Empty{});
        if constexpr (SUMS > 0 && X::MODE == CONTIGUOUS) {
          each.row = upcoming;  // few blocks fit, so their loads alone would leave the bus idle
          asm volatile("prefetch.global.L2 [%0];" :: "l"(x.base + each.offset(x)));
        }
      }
      return kept;
    } else {
      return Empty{};
    }
  }

  // Folds this lane's next block of positions, and moves past it.
  template <class State, class Body> DEV States<State, COUNT> block(Index& next, Body body) const {
    States<State, COUNT> folded;
    const Index stop = math::min(next + BLOCKED * ALL_LANES, end);
    ROLLED for (; next + (IN_FLIGHT - 1) * ALL_LANES < stop; next += IN_FLIGHT * ALL_LANES) {
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) body(spot(next + i * ALL_LANES), folded);
    }
    ROLLED for (; next < stop; next += ALL_LANES) body(spot(next), folded);
    return folded;
  }

  template <class State, class Body> DEV States<State, COUNT> sweep(Body body) const {
    States<State, COUNT> total;
    if constexpr (CHUNKS > 0) {
      UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        if (begin + chunk * ALL_LANES < end) body(spot(begin + chunk * ALL_LANES, chunk), total);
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
    if constexpr (RAGGED) {
      const Index single = begin < head ? begin : begin + end * WIDTH;
      if (single < Index(p.elements)) body(SpotOf<1>{at, {single}, 0, exists, sums}, total);
    }
    if constexpr (State::FOLDS > 0) merge_lanes(total);
    if constexpr (State::FOLDS > 0 && CLUSTER > 1) merge_blocks(total);
    return total;
  }
};

// A thread past the last row repeats it without writing, so that it reaches every barrier.
DEV Array<Index, KEPT> row_at(const Params& p, Index row) {
  Array<Index, KEPT> at = unflatten(math::min(row, Index(p.rows) - 1), p.kept);
  at[KEPT - 1] *= Row::COUNT;
  return at;
}

DEV void evaluate_row(const Params& p, Index row, int lane, ColumnSums& sums) {
  const auto at = row_at(p, row), upcoming = row_at(p, row + Index(gridDim.x) * ROW_THREADS);
  const Index begin = SPLIT ? at[0] * Index(p.span) : 0;
  Index end = math::min(begin + Index(p.span), Index(p.length)), head = 0;
  if constexpr (RAGGED) {
    head = -(u64(p.LEAD.base + p.LEAD.offset(at)) / sizeof(*p.LEAD.base)) % WIDTH;
    end = (Index(p.elements) - head) / WIDTH;
  }
  const bool exists = row < Index(p.rows);
  evaluate(p, Row{p, at, begin + lane, end, exists, lane == 0, sums, upcoming, head});
}

// A matrix does not depend on the kernel before, so its rows can travel while that still runs.
template <class... X> DEV void prefetch_rows(const Params& p, Index row, const X&... matrices) {
#if __CUDA_ARCH__ >= 900
  const auto at = row_at(p, row);
  const auto prefetch = [&](const auto& x) {
    const u32 bytes = Index(p.elements) * sizeof(*x.base);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 :: "l"(x.base + x.offset(at)), "r"(bytes));
  };
  (prefetch(matrices), ...);
#endif
}

// Adds up the sums of the block's rows of threads, and stores them as the block's split.
template <class P> DEV void store_sums(const P& p, const ColumnSums& sums, int lane, int place) {
  extern __shared__ __align__(16) char shared[];
  const auto all = reinterpret_cast<float(*)[LANES * CHUNKS * WIDTH]>(shared);
  const int columns = Index(p.length) * WIDTH;
  UNROLL for (int part = 0; part < SUMS; ++part) {
    __syncthreads();
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      float* own = &all[place][(chunk * LANES + lane) * WIDTH];
      write_run<WIDTH, true>(own, 1, WIDTH, sums[part][chunk].items);
    }
    __syncthreads();
    for (int column = threadIdx.x; column < columns; column += THREADS) {
      float sum = 0;
      _Pragma("unroll 8") for (int each = 0; each < ROW_THREADS; ++each) sum += all[each][column];
      p.summaries[(blockIdx.x * SUMS + part) * columns + column] = sum;
    }
  }
}

extern "C" __global__ CLUSTER_DIMS LAUNCH_BOUNDS
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  if constexpr (CLUSTER > 1) {  // a block must have started before another writes to it
    cluster_arrive();
    cluster_wait();
  }
  const int lane = ALONG_ROWS ? threadIdx.x % LANES : threadIdx.x / ROW_THREADS;
  const int place = ALONG_ROWS ? threadIdx.x / LANES : threadIdx.x % ROW_THREADS;
  Index first = Index(blockIdx.x / CLUSTER) * ROW_THREADS;
  if (lane == 0 && blockIdx.x < p.early_blocks) prefetch_rows(p, first + place PREFETCHED);
  grid_dependency_sync(independent_blocks);
  ColumnSums sums = {};
  if constexpr (SUMS == 0) {
    evaluate_row(p, first + place, blockIdx.x % CLUSTER * LANES + lane, sums);
  } else {
    ROLLED for (; first < Index(p.rows); first += Index(gridDim.x) * ROW_THREADS) {
      evaluate_row(p, first + place, lane, sums);
    }
    store_sums(p, sums, lane, place);
  }
}
