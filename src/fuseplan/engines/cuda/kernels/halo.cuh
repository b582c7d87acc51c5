// Stride-1 2-D convolution with few channels, on Hopper. A block keeps TILE_COLUMNS filters in
// shared memory for good. Each input patch is loaded once, with its halo, and every tap is a
// shifted view of it: the swizzle depends only on the address, so a tile may start at any pixel.
//
// One MMA covers a square of 8 x 8 pixels, and a tile is DOWN x ACROSS squares. Each consumer has
// its own tiles, ring and producer warp, so one's epilogue hides behind the other's multiplies.

constexpr int SQUARES = DOWN * ACROSS, TAPS = TAPS_DOWN * TAPS_ACROSS;
constexpr int PATCH_HEIGHT = 8 * DOWN + (TAPS_DOWN - 1) * DILATION_DOWN;
constexpr int PATCH_WIDTH = 8 * ACROSS + (TAPS_ACROSS - 1) * DILATION_ACROSS;
constexpr int PATCH_BYTES = PATCH_HEIGHT * PATCH_WIDTH * ROW_BYTES;
constexpr int STAGE_BYTES = (PATCH_BYTES + 1023) & ~1023;
constexpr int TAP_BYTES = TILE_COLUMNS * ROW_BYTES;
constexpr int FILTER_BYTES = CHANNEL_BLOCKS * TAPS * TAP_BYTES;

// The blocks that share a set of filters take the tiles in turn.
struct Share {
  Index column, first, stride;

  DEV Share(const Params& p, int consumer) {
    Index team_member = blockIdx.x;
    column = p.column_tiles.peel(team_member) * TILE_COLUMNS;
    first = team_member + consumer * Index(p.team);
    stride = CONSUMERS * Index(p.team);
  }
};

struct Tile {
  Index image, top, left;

  DEV Tile(const Params& p, Index flat) {
    left = p.tiles_across.peel(flat) * 8 * ACROSS;
    top = p.tiles_down.peel(flat) * 8 * DOWN;
    image = flat;
  }
};

// A warp's 16 pixels of a square: two rows of eight.
struct SquareRows {
  Index image, top, left, height, width;

  DEV SquareRows(const Params& p, const Tile& tile, int square)
      : image(tile.image), top(tile.top + square % DOWN * 8 + threadIdx.x / 32 % 4 * 2),
        left(tile.left + square / DOWN * 8), height(p.height), width(p.width) {}

  DEV Index operator()(int line) const {
    const Index y = top + line / 8, x = left + line % 8;
    return y < height && x < width ? (image * height + y) * width + x : -1;
  }
};

DEV void load_filters(const Params& p, u32 filters, Barrier done) {
  done.arrive_and_expect(FILTER_BYTES);
  ROLLED for (int i = 0; i < CHANNEL_BLOCKS * TAPS; ++i) {
    load_box(filters + i * TAP_BYTES, p.b, done, i / TAPS * 64, Share(p, 0).column, i % TAPS, 0);
  }
}

DEV void produce(const Params& p, const Share& share, u32 stages, Ring<STAGES> ring,
                 Barrier filters_ready) {
  ROLLED for (Index flat = share.first; flat < Index(p.tiles); flat += share.stride) {
    const Tile tile(p, flat);
    const int x = tile.left - int(p.before[1]), y = tile.top - int(p.before[0]);
    ROLLED for (int block = 0; block < CHANNEL_BLOCKS; ++block, ring.advance()) {
      ring.wait_until_empty();
      ring.full().arrive_and_expect(PATCH_BYTES);
      load_box(stages + ring.stage * STAGE_BYTES, p.a, ring.full(), 64 * block, x, y, tile.image);
      filters_ready.wait(0);  // nothing starts without them, so later patches must not delay them
    }
  }
}

DEV void multiply_patch(float (&sums)[SQUARES][TILE_COLUMNS / 2], u32 patch, u32 filters, int add) {
  const u64 a = describe_tile(patch, PATCH_WIDTH * ROW_BYTES), b = describe_tile(filters);
  begin_multiplies();
  UNROLL for (int tap = 0; tap < TAPS; ++tap) {
    UNROLL for (int k = 0; k < DEPTH_STEPS; ++k) {
      UNROLL for (int square = 0; square < SQUARES; ++square) {
        const int y = square % DOWN * 8 + tap / TAPS_ACROSS * DILATION_DOWN;
        const int x = square / DOWN * 8 + tap % TAPS_ACROSS * DILATION_ACROSS;
        multiply(sums[square], a + ((y * PATCH_WIDTH + x) * ROW_BYTES + 32 * k) / 16,
                 b + (tap * TAP_BYTES + 32 * k) / 16, add | tap | k);
      }
    }
  }
  commit_multiplies();
  wait_for_multiplies<0>();
  settle(sums);
}

DEV void consume(const Params& p, const Share& share, u32 stages, Ring<STAGES> ring, u32 filters,
                 Barrier filters_ready, char* staging) {
  constexpr bool HAS_ROOM = SQUARES * TILE_COLUMNS <= 128;
  float sums[SQUARES][TILE_COLUMNS / 2];
  Summary<TILE_COLUMNS> summary;
  ROLLED for (Index flat = share.first; flat < Index(p.tiles); flat += share.stride) {
    const Tile tile(p, flat);
    const auto rows = [&](int square) { return SquareRows(p, tile, square); };
    decltype(look_ahead<TILE_COLUMNS, HAS_ROOM>(p, rows(0), 0)) fetched[SQUARES];
    UNROLL for (int square = 0; square < SQUARES; ++square) {
      fetched[square] = look_ahead<TILE_COLUMNS, HAS_ROOM>(p, rows(square), share.column);
    }
    filters_ready.wait(0);
    ROLLED for (int block = 0; block < CHANNEL_BLOCKS; ++block, ring.advance()) {
      ring.wait_until_full();
      const u32 patch = stages + ring.stage * STAGE_BYTES;
      multiply_patch(sums, patch, filters + block * TAPS * TAP_BYTES, block);
      if (threadIdx.x % 128 == 0) ring.empty().arrive();
    }
    UNROLL for (int square = 0; square < SQUARES; ++square) {
      finish_rows<TILE_COLUMNS>(p, rows(square), share.column, sums[square], fetched[square],
                                staging, summary);
    }
  }
  summary.write<4 * CONSUMERS>(p, Share(p, 0).first, share.column, staging);
}

extern "C" __global__ __launch_bounds__(384, 1) void kernel(const __grid_constant__ Params p) {
  char* const memory = aligned_shared_memory();
  char* const staging = memory + FILTER_BYTES + CONSUMERS * STAGES * STAGE_BYTES;
  const u32 filters = shared_address(memory);
  const u32 barriers = shared_address(staging + 4 * CONSUMERS * STAGING_BYTES);
  const auto stages_of = [&](int consumer) {
    return filters + FILTER_BYTES + consumer * STAGES * STAGE_BYTES;
  };
  const auto ring_of = [&](int consumer) {
    return Ring<STAGES>{barriers + consumer * Ring<STAGES>::BARRIER_BYTES};
  };
  const Barrier filters_ready{ring_of(CONSUMERS).barriers};
  if (threadIdx.x == 0) {
    prefetch_map(p.a);
    prefetch_map(p.b);
    UNROLL for (int consumer = 0; consumer < CONSUMERS; ++consumer) ring_of(consumer).start(1);
    filters_ready.start(1);
  }
  publish_barriers();
  wait_for_earlier_kernels();

  const int role = warpgroup();
  if (role == CONSUMERS) {
    become_producer();
    const int warp = threadIdx.x / 32 % 4;
    if (threadIdx.x % 32 > 0) return;
    if (warp == CONSUMERS) load_filters(p, filters, filters_ready);
    if (warp < CONSUMERS) produce(p, Share(p, warp), stages_of(warp), ring_of(warp), filters_ready);
  } else {
    become_consumer();
    char* const mine = staging + threadIdx.x / 32 * STAGING_BYTES;
    consume(p, Share(p, role), stages_of(role), ring_of(role), filters, filters_ready, mine);
  }
}
