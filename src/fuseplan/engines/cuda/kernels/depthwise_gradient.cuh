// The filter gradient of a depthwise convolution. A thread keeps one row of the filter for WIDTH
// channels, and takes a share of each tile's runs of RUN neighbouring positions.

constexpr int LANES = COLUMNS / WIDTH, RUNS = DOWN * ACROSS / RUN;
constexpr int SHARES = THREADS / LANES / FILTER_ROWS;
constexpr int SUMS_PITCH = COLUMNS + 1;  // spreads the banks

using Sums = float[ROW_TAPS][WIDTH];

// Positions past the edge are left out, since their zeros might meet an infinity.
DEV void add_run(const GradientStage& stage, int y, int x, int count, int row, int column,
                 Sums& sums) {
  const int source_y = y * STRIDE_Y + row * DILATION_Y;
  UNROLL for (int j = 0; j < RUN; ++j) {
    if (j >= count) break;
    const auto gradient = stage.dy.read<WIDTH>(y, x + j, column);
    UNROLL for (int tap = 0; tap < ROW_TAPS; ++tap) {
      const int source_x = x * STRIDE_X + (j * STRIDE_X + tap * DILATION_X);
      const auto value = stage.x.read<WIDTH>(source_y, source_x, column);
      UNROLL for (int i = 0; i < WIDTH; ++i) {
        sums[tap][i] = fma(value[i], gradient[i], sums[tap][i]);
      }
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  extern __shared__ __align__(128) char shared[];
  const Block block(p);
  const int column = threadIdx.x % LANES * WIDTH;
  const int row = threadIdx.x / LANES % FILTER_ROWS, share = threadIdx.x / LANES / FILTER_ROWS;

  Sums total = {};
  grid_dependency_sync(independent_blocks);
  each_tile<GradientStage>(p, block, shared, [] {}, [&](const Tile& tile, const auto& stage) {
    Sums sums = {};  // a tile's own keep a long sum accurate
    ROLLED for (u32 run = share; run < RUNS; run += SHARES) {
      const int y = run % DOWN, x = run / DOWN * RUN;
      if (tile.has(y, x + RUN - 1)) add_run(stage, y, x, RUN, row, column, sums);
      else if (y < tile.down) add_run(stage, y, x, tile.across - x, row, column, sums);
    }
    UNROLL for (int tap = 0; tap < ROW_TAPS; ++tap) {
      UNROLL for (int i = 0; i < WIDTH; ++i) total[tap][i] += sums[tap][i];
    }
  });

  const auto shares = reinterpret_cast<float(*)[ALL_TAPS][SUMS_PITCH]>(shared);
  __syncthreads();
  UNROLL for (int tap = 0; tap < ROW_TAPS; ++tap) {
    UNROLL for (int i = 0; i < WIDTH; ++i) {
      shares[share][row * ROW_TAPS + tap][column + i] = total[tap][i];
    }
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < ALL_TAPS * COLUMNS; i += THREADS) {
    const int tap = i % ALL_TAPS, channel = i / ALL_TAPS;
    float sum = 0;
    UNROLL for (int each = 0; each < SHARES; ++each) sum += shares[each][tap][channel];
    store_partial(p, block, tap, channel, channel, sum);
  }
}
