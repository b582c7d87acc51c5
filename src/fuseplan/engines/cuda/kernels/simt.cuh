// Any contraction, on the ordinary arithmetic units. The threads form a 16 x 16 grid; each holds
// squares of QUAD x QUAD results, spread so that a warp reads shared memory without conflicts.

using Value = Wide<LoaderA::Stored>;

constexpr int SIDE = 16;
constexpr int MY_ROWS = TILE_ROWS / SIDE, MY_COLUMNS = TILE_COLUMNS / SIDE;
constexpr int QUAD_ROWS = least(4, MY_ROWS), QUAD_COLUMNS = least(4, MY_COLUMNS);

// QUAD_COLUMNS results of one row, for the epilogue.
struct Strip {
  static constexpr int COUNT = QUAD_COLUMNS;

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
template <class Loader, int LINES, bool ALONG_DEPTH, int WIDTH> struct Feed {
  using Shared = Value[TILE_DEPTH][LINES + 4];

  Loader loader;
  Value waiting[Loader::VECTORS][WIDTH];

  DEV void fetch(Index begin, Index end) {
    loader.fetch(begin, end, [&](int number, int, int, const auto* address, bool exists) {
      read_run<WIDTH, true>(address, 1, exists ? WIDTH : 0, waiting[number]);
    });
  }

  DEV void deliver(Shared& shared) const {
    loader.each([&](int number, int line, int depth) {
      if constexpr (ALONG_DEPTH) {
        UNROLL for (int i = 0; i < WIDTH; ++i) shared[depth + i][line] = waiting[number][i];
      } else {
        write_run<WIDTH, true>(&shared[depth][line], 1, WIDTH, waiting[number]);
      }
    });
  }
};

// This thread's values from one depth of a tile.
template <int MINE, int QUAD> DEV Array<Value, MINE> my_values(const Value* lines, int place) {
  Array<Value, MINE> values;
  UNROLL for (int i = 0; i < MINE; i += QUAD) {
    read_run<QUAD, true>(lines + i * SIDE + place * QUAD, 1, QUAD, &values[i]);
  }
  return values;
}

DEV float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEV double multiply_add(double a, double b, double c) { return fma(a, b, c); }
template <class T> DEV T multiply_add(T a, T b, T c) { return T(u64(a) * u64(b) + u64(c)); }

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT)
void kernel(const __grid_constant__ Params p) {
  const Tile tile(p);
  Feed<LoaderA, TILE_ROWS, A_ALONG_DEPTH, A_WIDTH> a{LoaderA(p.a, tile.batch, tile.row)};
  Feed<LoaderB, TILE_COLUMNS, B_ALONG_DEPTH, B_WIDTH> b{LoaderB(p.b, tile.batch, tile.column)};
  __shared__ __align__(16) decltype(a)::Shared a_tiles[2];
  __shared__ __align__(16) decltype(b)::Shared b_tiles[2];

  // A warp is 4 x 8 threads of the grid.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int down = warp / 2 * 4 + lane / 8, across = warp % 2 * 8 + lane % 8;
  Value sums[MY_ROWS][MY_COLUMNS] = {};
  BlockedSum<Value, MY_ROWS, MY_COLUMNS> blocks;

  wait_for_earlier_kernels();
  a.fetch(tile.depth_begin, tile.depth_end);
  b.fetch(tile.depth_begin, tile.depth_end);
  int side = 0;
  ROLLED for (Index depth = tile.depth_begin; depth < tile.depth_end; depth += TILE_DEPTH) {
    side ^= 1;
    a.deliver(a_tiles[side]);
    b.deliver(b_tiles[side]);
    __syncthreads();
    a.fetch(depth + TILE_DEPTH, tile.depth_end);
    b.fetch(depth + TILE_DEPTH, tile.depth_end);
    UNROLL for (int k = 0; k < TILE_DEPTH; ++k) {
      const auto left = my_values<MY_ROWS, QUAD_ROWS>(a_tiles[side][k], down);
      const auto right = my_values<MY_COLUMNS, QUAD_COLUMNS>(b_tiles[side][k], across);
      UNROLL for (int i = 0; i < MY_ROWS; ++i) {
        UNROLL for (int j = 0; j < MY_COLUMNS; ++j) {
          sums[i][j] = multiply_add(left[i], right[j], sums[i][j]);
        }
      }
    }
    blocks.after_step(sums);
  }
  blocks.finish(sums);

  // The rows move up by one each turn, so the epilogue is compiled once and stays in registers.
  ROLLED for (int i = 0; i < MY_ROWS; ++i) {
    const Index row = tile.row + (i / QUAD_ROWS * SIDE + down) * QUAD_ROWS + i % QUAD_ROWS;
    if (row >= Index(p.a.line_count)) return;
    const auto at = unflatten(tile.rows_before + row, p.rows);
    UNROLL for (int j = 0; j < MY_COLUMNS; j += QUAD_COLUMNS) {
      const Index column = tile.column + j * SIDE + across * QUAD_COLUMNS;
      const int columns = least<Index>(QUAD_COLUMNS, Index(p.columns) - column);
      if (columns > 0) evaluate(p, Strip{at, column, columns}, &sums[0][j]);
    }
    UNROLL for (int below = 1; below < MY_ROWS; ++below) {
      UNROLL for (int j = 0; j < MY_COLUMNS; ++j) sums[below - 1][j] = sums[below][j];
    }
  }
}
