// The filter gradient of a convolution with few channels a group, on mma.sync. M is a bundle's
// units, N its columns, and K a tile's positions. A warp keeps WARP_TILES pairs of units.

constexpr int BUNDLE_WARPS = THREADS / 32 / BUNDLES;

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  extern __shared__ __align__(128) char shared[];
  const Block block(p);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int bundle = warp / BUNDLE_WARPS, first_unit = warp % BUNDLE_WARPS * WARP_TILES * 2;
  const int second = lane / 8 % 2;  // whether this lane points at the second unit, and 8 columns
  int offsets[WARP_TILES];
  UNROLL for (int t = 0; t < WARP_TILES; ++t) {
    offsets[t] = unit_offset(bundle, first_unit + 2 * t + second);
  }
  // Both operands read these past the edge, lest a zero in one meet the other's infinity.
  char* zeros = shared + 2 * GradientStage::BYTES;
  const auto clear = [&] { reinterpret_cast<u32*>(zeros)[lane % 4] = 0; };

  float accum[WARP_TILES][BUNDLE_COLUMNS / 2] = {};
  grid_dependency_sync(independent_blocks);
  each_tile<GradientStage>(p, block, shared, clear, [&](const Tile& tile, const auto& stage) {
    _Pragma("unroll 2") for (int first = 0; first < tile.down * ACROSS; first += 16) {
      const u32 position = first + lane / 16 * 8 + lane % 8;
      const int y = position / ACROSS, x = position % ACROSS;
      const auto address = [&](const void* pixel, int offset) {
        return tile.has(y, x) ? shared_address(pixel) + offset : shared_address(zeros);
      };
      Registers b[(BUNDLE_COLUMNS + 15) / 16];
      UNROLL for (int column = 0; column < BUNDLE_COLUMNS; column += 16) {
        const int offset = 2 * column + (column + 8 < BUNDLE_COLUMNS ? 16 * second : 0);
        const u32 source = address(stage.dy.at(y, x, bundle * BUNDLE_COLUMNS), offset);
        ldmatrix(source, b[column / 16].items, true);
      }
      UNROLL for (int t = 0; t < WARP_TILES; ++t) {
        Registers a;
        ldmatrix(address(stage.x.at(y * STRIDE_Y, x * STRIDE_X, 0), offsets[t]), a.items, true);
        UNROLL for (int column = 0; column < BUNDLE_COLUMNS; column += 8) {
          mma_sync<Stored>(&accum[t][column / 2], a, b[column / 16], column / 8 % 2);
        }
      }
    }
  });

  UNROLL for (int t = 0; t < WARP_TILES; ++t) {
    UNROLL for (int i = 0; i < BUNDLE_COLUMNS / 2; ++i) {
      const int unit = first_unit + 2 * t + i / 2 % 2;
      const int channel = bundle * BUNDLE_CHANNELS + unit % TAP_UNITS * 8 + lane / 4;
      const int column = bundle * BUNDLE_COLUMNS + i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (unit < UNITS) store_partial(p, block, unit / TAP_UNITS, channel, column, accum[t][i]);
    }
  }
}
