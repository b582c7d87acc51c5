// Any contraction, on the ordinary arithmetic units. The threads form a 16 x 16 grid; each holds
// squares of QUAD x QUAD results, spread so that a warp reads shared memory without conflicts.

using Value = Wide<LoaderA::Stored>;

constexpr int SIDE = 16;
constexpr int THREAD_M = TILE_M / SIDE, THREAD_N = TILE_N / SIDE;
constexpr int QUAD_M = math::min(4, THREAD_M), QUAD_N = math::min(4, THREAD_N);

// QUAD_N results of one row, for the epilogue.
struct Strip {
  static constexpr int COUNT = QUAD_N;

  Array<Index, RANK - 1> row;
  Index column;
  int columns;  // how many exist

  template <class X> DEV Index offset(const X& x) const {
    return x.offset(row) + column * x.step(RANK - 1);
  }

  template <class X> DEV auto load(const X& x) const {
    return read<COUNT>(x, offset(x), RANK - 1, columns);
  }

  template <class X>
  DEV void store(const X& x, const Array<typename X::Value, COUNT>& values) const {
    write<COUNT>(x, offset(x), RANK - 1, values.items, columns);
  }
};

// An operand's tile on its way from global memory, through registers, to shared memory.
template <class Loader, int TILE_MN, bool K_MAJOR, int WIDTH> struct Feed {
  using Shared = Value[TILE_K][TILE_MN + 4];

  Loader loader;
  Value waiting[Loader::VECTORS][WIDTH];

  DEV void fetch(Index begin, Index end) {
    loader.fetch(begin, end, [&](int number, int, int, const auto* address, bool exists) {
      read_run<WIDTH, true>(address, 1, exists ? WIDTH : 0, waiting[number]);
    });
  }

  DEV void deliver(Shared& shared) const {
    loader.each([&](int number, int mn, int k) {
      if constexpr (K_MAJOR) {
        UNROLL for (int i = 0; i < WIDTH; ++i) shared[k + i][mn] = waiting[number][i];
      } else {
        write_run<WIDTH, true>(&shared[k][mn], 1, WIDTH, waiting[number]);
      }
    });
  }
};

// This thread's values from one k of a tile.
template <int MINE, int QUAD> DEV Array<Value, MINE> my_values(const Value* row, int place) {
  Array<Value, MINE> values;
  UNROLL for (int i = 0; i < MINE; i += QUAD) {
    read_run<QUAD, true>(row + i * SIDE + place * QUAD, 1, QUAD, &values[i]);
  }
  return values;
}

DEV float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEV double multiply_add(double a, double b, double c) { return fma(a, b, c); }
template <class T> DEV T multiply_add(T a, T b, T c) { return T(u64(a) * u64(b) + u64(c)); }

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  const BlockTile tile(p);
  Feed<LoaderA, TILE_M, A_K_MAJOR, A_WIDTH> a{LoaderA(p.a, tile.batch, tile.m)};
  Feed<LoaderB, TILE_N, B_K_MAJOR, B_WIDTH> b{LoaderB(p.b, tile.batch, tile.n)};
  __shared__ __align__(16) decltype(a)::Shared a_tiles[2];
  __shared__ __align__(16) decltype(b)::Shared b_tiles[2];

  // A warp is 4 x 8 threads of the grid.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int down = warp / 2 * 4 + lane / 8, across = warp % 2 * 8 + lane % 8;
  Value accum[THREAD_M][THREAD_N] = {};
  BlockedAccumulator<Value, THREAD_M, THREAD_N> blocks;

  grid_dependency_sync(independent_blocks);
  a.fetch(tile.k_begin, tile.k_end);
  b.fetch(tile.k_begin, tile.k_end);
  int side = 0;
  ROLLED for (Index begin = tile.k_begin; begin < tile.k_end; begin += TILE_K) {
    side ^= 1;
    a.deliver(a_tiles[side]);
    b.deliver(b_tiles[side]);
    __syncthreads();
    a.fetch(begin + TILE_K, tile.k_end);
    b.fetch(begin + TILE_K, tile.k_end);
    UNROLL for (int k = 0; k < TILE_K; ++k) {
      const auto left = my_values<THREAD_M, QUAD_M>(a_tiles[side][k], down);
      const auto right = my_values<THREAD_N, QUAD_N>(b_tiles[side][k], across);
      UNROLL for (int i = 0; i < THREAD_M; ++i) {
        UNROLL for (int j = 0; j < THREAD_N; ++j) {
          accum[i][j] = multiply_add(left[i], right[j], accum[i][j]);
        }
      }
    }
    blocks.after_step(accum);
  }
  blocks.finish(accum);

  // The rows move up by one each turn, so the epilogue is compiled once and stays in registers.
  ROLLED for (int i = 0; i < THREAD_M; ++i) {
    const Index row = tile.m + (i / QUAD_M * SIDE + down) * QUAD_M + i % QUAD_M;
    if (row >= Index(p.a.mn_size)) return;
    const auto at = unflatten(tile.rows_before + row, p.m_axes);
    UNROLL for (int j = 0; j < THREAD_N; j += QUAD_N) {
      const Index column = tile.n + j * SIDE + across * QUAD_N;
      const int columns = math::min<Index>(QUAD_N, Index(p.n) - column);
      if (columns > 0) evaluate(p, Strip{at, column, columns}, &accum[0][j]);
    }
    UNROLL for (int below = 1; below < THREAD_M; ++below) {
      UNROLL for (int j = 0; j < THREAD_N; ++j) accum[below - 1][j] = accum[below][j];
    }
  }
}
