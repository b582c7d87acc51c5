// 2-D convolution of at most four channels, as a network's first layer is, on mma.sync.
//
// A pixel is padded to four channels, 8 bytes, and one MMA's K is four taps: that is just
// what a thread holds of one row. A block keeps TILE_N filters in shared memory for good,
// and takes tiles of 16 x 16 positions in turn. Each warp has ROWS rows of a tile. The next
// tile's pixels travel to registers while this one is multiplied.

constexpr int SIDE = 16, THREADS = 32 * SIDE / ROWS;
constexpr int TAPS = TAPS_DOWN * TAPS_ACROSS, STEPS = (TAPS + 3) / 4;
constexpr int PATCH_HEIGHT = (SIDE - 1) * STRIDE_DOWN + (TAPS_DOWN - 1) * DILATION_DOWN + 1;
constexpr int PATCH_WIDTH = (SIDE - 1) * STRIDE_ACROSS + (TAPS_ACROSS - 1) * DILATION_ACROSS + 1;
constexpr int PATCH_PIXELS = PATCH_HEIGHT * PATCH_WIDTH, FILTER_PIXELS = STEPS * TILE_N * 4;

struct alignas(8) Pixel { u32 low, high; };

// A pixel on its way from global memory. Nothing waits for it until it is packed.
struct Channels {
  u16 bits[4] = {};

  DEV void read(const Stored* first, Index step) {
    UNROLL for (int i = 0; i < CHANNELS; ++i) bits[i] = first[i * step].bits;
  }

  DEV Pixel packed() const { return {bits[0] | u32(bits[1]) << 16, bits[2] | u32(bits[3]) << 16}; }
};

using Share = Array<Channels, (PATCH_PIXELS + THREADS - 1) / THREADS>;  // a thread's, of a patch
constexpr int SHARE = sizeof(Share) / sizeof(Channels);

// In the order in which the lanes read them: by step, then filter, then tap.
DEV void load_filters(const Params& p, Index first, Pixel* filters) {
  _Pragma("unroll 13") for (int i = threadIdx.x; i < FILTER_PIXELS; i += THREADS) {
    const int tap = i / (4 * TILE_N) * 4 + i % 4;
    const Index column = first + i / 4 % TILE_N;
    const Index offset = column * Index(p.b_steps[0]) + tap / TAPS_ACROSS * Index(p.b_steps[1]) +
                         tap % TAPS_ACROSS * Index(p.b_steps[2]);
    Channels filter;
    if (tap < TAPS && column < Index(p.n)) filter.read(p.b + offset, p.b_steps[3]);
    filters[i] = filter.packed();
  }
}

struct StemTile {
  Index image, top, left;

  DEV StemTile(const Params& p, Index flat) {
    left = p.tiles_across.divmod(flat) * SIDE;
    top = p.tiles_down.divmod(flat) * SIDE;
    image = flat;
  }

  DEV Share fetch(const Params& p) const {
    Share pixels;
    UNROLL for (int turn = 0; turn < SHARE; ++turn) {
      const int i = turn * THREADS + threadIdx.x;
      const Index y = top * STRIDE_DOWN - Index(p.before[0]) + i / PATCH_WIDTH;
      const Index x = left * STRIDE_ACROSS - Index(p.before[1]) + i % PATCH_WIDTH;
      const bool exists = y >= 0 && y < Index(p.sizes[0]) && x >= 0 && x < Index(p.sizes[1]);
      const Index offset =
          image * Index(p.a_steps[0]) + y * Index(p.a_steps[1]) + x * Index(p.a_steps[2]);
      if (exists && i < PATCH_PIXELS) pixels[turn].read(p.a + offset, p.a_steps[3]);
    }
    return pixels;
  }

  DEV MatrixRows row(const Params& p, int down) const {
    const Index y = top + down, height = p.counts[0], width = p.counts[1];
    return {(image * height + y) * width, left, y < height ? width : 0};
  }
};

// The patch holds every pixel's low word, then every high one. So each load lands in the very
// register that the MMA wants it in.
DEV void mma_step(float (&accum)[ROWS][TILE_N / 2], const u32* patch, const Pixel* filters,
                  int step, bool is_ragged) {
  const int lane = threadIdx.x % 32, tap = 4 * step + lane % 4;
  const int y = threadIdx.x / 32 * ROWS * STRIDE_DOWN + u32(tap) / TAPS_ACROSS * DILATION_DOWN;
  const int x = lane / 4 * STRIDE_ACROSS + u32(tap) % TAPS_ACROSS * DILATION_ACROSS;
  Array<u32, 4> a[ROWS];
  UNROLL for (int row = 0; row < ROWS; ++row) {
    const u32* near = patch + (y + row * STRIDE_DOWN) * PATCH_WIDTH + x;
    UNROLL for (int i = 0; i < 4; ++i) {
      // A tap past the last must be zero on this side too, or it could bring in a NaN.
      const bool exists = (!is_ragged || tap < TAPS) && (i < 2 || CHANNELS > 2);
      a[row][i] = exists ? near[i % 2 * 8 * STRIDE_ACROSS + i / 2 * PATCH_PIXELS] : 0;
    }
  }
  UNROLL for (int j = 0; j < TILE_N / 8; ++j) {
    const Pixel filter = filters[(step * TILE_N + 8 * j) * 4 + lane];
    const Array<u32, 4> b{filter.low, 0, filter.high, 0};
    UNROLL for (int row = 0; row < ROWS; ++row) mma_sync<Stored>(&accum[row][4 * j], a[row], b, 0);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  extern __shared__ __align__(128) char shared[];
  char* const staging = shared + threadIdx.x / 32 * STAGING_BYTES;
  Pixel* const filters = reinterpret_cast<Pixel*>(shared + THREADS / 32 * STAGING_BYTES);
  u32* const patch = reinterpret_cast<u32*>(filters + FILTER_PIXELS);
  Index first = blockIdx.x;
  const Index column = p.n_tiles.divmod(first) * TILE_N;

  grid_dependency_sync(independent_blocks);
  Share pixels = StemTile(p, first).fetch(p);
  load_filters(p, column, filters);
  Summary<TILE_N> summary;
  ROLLED for (Index flat = first; flat < Index(p.tiles); flat += Index(p.team)) {
    const StemTile tile(p, flat);
    UNROLL for (int turn = 0; turn < SHARE; ++turn) {
      const int i = turn * THREADS + threadIdx.x;
      const Pixel pixel = pixels[turn].packed();
      if (i < PATCH_PIXELS) patch[i] = pixel.low, patch[PATCH_PIXELS + i] = pixel.high;
    }
    __syncthreads();
    if (flat + Index(p.team) < Index(p.tiles)) pixels = StemTile(p, flat + Index(p.team)).fetch(p);
    float accum[ROWS][TILE_N / 2] = {};
    _Pragma("unroll 2") for (int step = 0; step < TAPS / 4; ++step) {
      mma_step(accum, patch, filters, step, false);
    }
    if (TAPS % 4) mma_step(accum, patch, filters, TAPS / 4, true);
    __syncthreads();
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const MatrixRows rows = tile.row(p, threadIdx.x / 32 * ROWS + row);
      const auto fetched = prefetch_epilogue<TILE_N, true>(p, rows, column);
      run_epilogue<TILE_N>(p, rows, column, accum[row], fetched, staging, summary);
    }
  }
  summary.write<THREADS / 32>(p, first, column, staging);
}
