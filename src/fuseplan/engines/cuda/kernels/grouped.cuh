// Convolution with few channels a group, on mma.sync. The filter stays in shared memory, and each
// tap is read from the one patch. A warp computes WARP_TILES x 16 positions of all COLUMNS.
//
// A bundle of several PARTS has a filter of blocks on the diagonal, whose zeros would turn another
// part's infinity into NaN. So a warp that meets a NaN starts again, and takes each part alone.

constexpr int WARPS = THREADS / 32, POSITIONS = DOWN * ACROSS, PAIRS = (UNITS + 1) / 2;
constexpr int WEIGHT_ROWS = COLUMNS * 2 * PAIRS;  // of 16 bytes

// The filter is kept as 8 x 8 matrices, for each 8 columns and each unit. A row runs along the
// channels if FILTER_K_MAJOR, and else along the columns.
DEV void load_weights(const Params& p, const Block& block, Bits<Stored, 8>* weights) {
  _Pragma("unroll 2") for (u32 i = threadIdx.x; i < WEIGHT_ROWS; i += THREADS) {
    const int unit = i / 8 % (2 * PAIRS), tap = unit / TAP_UNITS;
    const int column = i / 8 / (2 * PAIRS) * 8 + (FILTER_K_MAJOR ? i % 8 : 0);
    Index group = block.column + column;
    const bool exists = unit < UNITS && group < Index(p.n);
    const Index filter = p.filters.divmod(group);
    const int part_start = PARTS > 1 ? column % 8 - filter : 0;
    const int channel = unit % TAP_UNITS * 8 + (FILTER_K_MAJOR ? 0 : i % 8) - part_start;
    const Stored* first = p.w.at(group, filter, tap / ROW_TAPS, tap % ROW_TAPS, channel);
    if constexpr (FILTER_VECTORS) {
      const bool is_own = exists && channel < Index(p.channels);
      cp_async<16, true>(&weights[i], is_own ? first : p.w.base, is_own);
    } else {
      float values[8];
      UNROLL for (int j = 0; j < 8; ++j) {
        const bool is_own = exists && channel + j >= 0 && channel + j < Index(p.channels);
        values[j] = is_own ? read_one(first + j * Index(p.w.strides[4])) : 0;
      }
      weights[i].set(values);
    }
  }
}

// Sixteen positions of a tile, as the epilogue's rows.
struct TileRows {
  const Params& p;
  const Tile& tile;
  int first;

  DEV Index operator()(int i) const {
    const int y = u32(first + i) / ACROSS, x = u32(first + i) % ACROSS;
    const Index row = tile.image * Index(p.positions[0]) + tile.top + y;
    return tile.has(y, x) ? row * Index(p.positions[1]) + tile.left + x : -1;
  }
};

using Accum = float[WARP_TILES][COLUMNS / 2];

// The part whose channels, and whose columns, this lane holds.
DEV int own_part() { return threadIdx.x % 4 * PARTS / 4; }

// Unless it `counts`, this lane's channels are taken as zeros.
DEV void multiply(const InputPatch& patch, const void* weights, int first, bool counts,
                  Accum& accum) {
  const int lane = threadIdx.x % 32, second = lane / 16;
  const u32 filter = shared_address(weights) + (second * 2 * PAIRS + lane / 8 % 2) * 128;
  u32 pixels[WARP_TILES];
  UNROLL for (int t = 0; t < WARP_TILES; ++t) {
    const u32 position = math::min(first + 16 * t + lane % 16, POSITIONS - 1);
    const int y = position / ACROSS, x = position % ACROSS;
    pixels[t] = shared_address(patch.at(y * STRIDE_Y, x * STRIDE_X, 0));
  }
  UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
    Registers a[WARP_TILES], b;
    UNROLL for (int column = 0; column < COLUMNS; column += 8) {
      if (column % 16 == 0) {
        const int matrix = column / 8 * 2 * PAIRS + 2 * pair;
        ldmatrix(filter + lane % 8 * 16 + matrix * 128, b.items, !FILTER_K_MAJOR);
        b = {b[0], b[2], b[1], b[3]};  // an MMA's two are loaded as neighbours
      }
      UNROLL for (int t = 0; t < WARP_TILES; ++t) {
        if (column % BUNDLE_COLUMNS == 0) {
          const int apart = unit_offset(0, 2 * pair + 1) - unit_offset(0, 2 * pair);
          const int offset = unit_offset(column / BUNDLE_COLUMNS, 2 * pair);
          ldmatrix(pixels[t] + second * apart + offset, a[t].items);
          if (2 * pair + 1 == UNITS) a[t][2] = a[t][3] = 0;
        }
        mma_sync<Stored>(&accum[t][column / 2], counts ? a[t] : Registers{}, b, column / 8 % 2);
      }
    }
  }
}

DEV void keep_parts_apart(const InputPatch& patch, const void* weights, int first, Accum& accum) {
  float* const sums = accum[0];
  float total = 0;
  UNROLL for (int i = 0; i < WARP_TILES * COLUMNS / 2; ++i) total += sums[i];
  if (!__any_sync(~0u, total != total)) return;
  ROLLED for (int part = 0; part < PARTS; ++part) {
    Accum alone = {};
    multiply(patch, weights, first, part == own_part(), alone);
    if (part == own_part()) memcpy(accum, alone, sizeof(alone));
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  extern __shared__ __align__(128) char shared[];
  const int warp = threadIdx.x / 32;
  const auto weights = reinterpret_cast<Bits<Stored, 8>*>(shared);
  char* staging = shared + 16 * WEIGHT_ROWS + warp * STAGING_BYTES;
  char* stages = shared + 16 * WEIGHT_ROWS + WARPS * STAGING_BYTES;
  const Block block(p);

  const auto convolve = [&](const Tile& tile, const InputStage& stage) {
    const int first = warp * WARP_TILES * 16;
    if (first >= tile.down * ACROSS) return;
    const auto prefetch = [&](int t) {
      return prefetch_epilogue<COLUMNS, true>(p, TileRows{p, tile, first + 16 * t}, block.column);
    };
    decltype(prefetch(0)) fetched[WARP_TILES];
    UNROLL for (int t = 0; t < WARP_TILES; ++t) fetched[t] = prefetch(t);
    Accum accum = {};
    multiply(stage.x, weights, first, true, accum);
    if constexpr (PARTS > 1) keep_parts_apart(stage.x, weights, first, accum);
    UNROLL for (int t = 0; t < WARP_TILES; ++t) {
      const TileRows rows{p, tile, first + 16 * t};
      run_epilogue<COLUMNS>(p, rows, block.column, accum[t], fetched[t], staging);
    }
  };
  grid_dependency_sync(independent_blocks);
  each_tile<InputStage>(p, block, stages, [&] { load_weights(p, block, weights); }, convolve);
}
