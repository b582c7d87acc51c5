// Depthwise convolution. A thread computes RUN neighbouring positions of WIDTH channels, so that
// each element that it reads serves a whole row of the filter.

constexpr int LANES = COLUMNS / WIDTH, RUNS = DOWN * ACROSS / RUN;
constexpr int WEIGHTS_PITCH = COLUMNS + 4;  // spreads the banks
constexpr int UNROLLED_ROWS = ALL_TAPS <= 25 ? FILTER_ROWS : 1;

DEV void load_weights(const Params& p, const Block& block, float* weights) {
  _Pragma("unroll 16") for (u32 first = 0; first < ALL_TAPS * COLUMNS; first += THREADS) {
    // Threads past the end repeat the last, so that no load waits behind a branch.
    const u32 i = math::min<u32>(first + threadIdx.x, ALL_TAPS * COLUMNS - 1);
    const int tap = i % ALL_TAPS, column = i / ALL_TAPS;
    const Index group = math::min(block.column + column, Index(p.x.sizes[2]) - 1);
    const Stored* weight = p.w.at(group, 0, tap / ROW_TAPS, tap % ROW_TAPS, 0);
    weights[tap * WEIGHTS_PITCH + column] = read_one(weight);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  extern __shared__ __align__(128) char shared[];
  float* weights = reinterpret_cast<float*>(shared + 2 * InputStage::BYTES);
  const Block block(p);
  const int column = threadIdx.x % LANES * WIDTH;

  const auto convolve = [&](const Tile& tile, const InputStage& stage) {
    if (block.column + column >= Index(p.x.sizes[2])) return;
    ROLLED for (u32 run = threadIdx.x / LANES; run < RUNS; run += THREADS / LANES) {
      const int y = run % DOWN, x = run / DOWN * RUN;
      if (!tile.has(y, x)) continue;
      float accum[RUN * WIDTH] = {};
      _Pragma("unroll UNROLLED_ROWS") for (int row = 0; row < FILTER_ROWS; ++row) {
        const int source_y = y * STRIDE_Y + row * DILATION_Y;
        UNROLL for (int tap = 0; tap < ROW_TAPS; ++tap) {
          const float* own = weights + (row * ROW_TAPS + tap) * WEIGHTS_PITCH + column;
          float weight[WIDTH];
          read_run<WIDTH, true>(own, 1, WIDTH, weight);
          UNROLL for (int j = 0; j < RUN; ++j) {
            const int source_x = x * STRIDE_X + (j * STRIDE_X + tap * DILATION_X);
            const auto value = stage.x.read<WIDTH>(source_y, source_x, column);
            UNROLL for (int i = 0; i < WIDTH; ++i) {
              accum[j * WIDTH + i] = fma(value[i], weight[i], accum[j * WIDTH + i]);
            }
          }
        }
      }
      const Array<Index, RANK> at{tile.image, tile.top + y, tile.left + x, block.column + column};
      const int count = math::min(RUN, tile.across - x);
      if (count == RUN) evaluate(p, Rectangle<RUN, WIDTH>{at, RUN, WIDTH}, accum);
      else evaluate(p, Rectangle<RUN, WIDTH>{at, count, WIDTH}, accum);
    }
  };
  grid_dependency_sync(independent_blocks);
  each_tile<InputStage>(p, block, shared, [&] { load_weights(p, block, weights); }, convolve);
}
