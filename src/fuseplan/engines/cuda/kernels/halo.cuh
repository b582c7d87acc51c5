// Stride-1 2-D convolution with few channels, on Hopper. A block keeps TILE_N filters in
// shared memory for good. Each input patch is loaded once, with its halo, and every tap is a
// shifted view of it: the swizzle depends only on the address, so a tile may start at any pixel.
//
// One MMA covers a square of 8 x 8 pixels, and a tile is DOWN x ACROSS squares. Each consumer has
// its own tiles, pipeline and producer warp, so one's epilogue hides behind the other's wgmmas.

constexpr int SQUARES = DOWN * ACROSS, TAPS = TAPS_DOWN * TAPS_ACROSS;
constexpr int PATCH_HEIGHT = 8 * DOWN + (TAPS_DOWN - 1) * DILATION_DOWN;
constexpr int PATCH_WIDTH = 8 * ACROSS + (TAPS_ACROSS - 1) * DILATION_ACROSS;
constexpr int PATCH_BYTES = PATCH_HEIGHT * PATCH_WIDTH * ROW_BYTES;
constexpr int STAGE_BYTES = (PATCH_BYTES + 1023) & ~1023;
constexpr int TAP_BYTES = TILE_N * ROW_BYTES;
constexpr int FILTER_BYTES = CHANNEL_BLOCKS * TAPS * TAP_BYTES;

// The blocks that share a set of filters take the tiles in turn.
struct Share {
  Index n, first, stride;

  DEV Share(const Params& p, int consumer) {
    Index team_member = blockIdx.x;
    n = p.n_tiles.divmod(team_member) * TILE_N;
    first = team_member + consumer * Index(p.team);
    stride = CONSUMERS * Index(p.team);
  }
};

struct HaloTile {
  Index image, top, left;

  DEV HaloTile(const Params& p, Index flat) {
    left = p.tiles_across.divmod(flat) * 8 * ACROSS;
    top = p.tiles_down.divmod(flat) * 8 * DOWN;
    image = flat;
  }
};

// A warp's 16 pixels of a square: two rows of eight.
struct SquareRows {
  Index image, top, left, height, width;

  DEV SquareRows(const Params& p, const HaloTile& tile, int square)
      : image(tile.image), top(tile.top + square % DOWN * 8 + threadIdx.x / 32 % 4 * 2),
        left(tile.left + square / DOWN * 8), height(p.height), width(p.width) {}

  DEV Index operator()(int i) const {
    const Index y = top + i / 8, x = left + i % 8;
    return y < height && x < width ? (image * height + y) * width + x : -1;
  }
};

DEV void load_filters(const Params& p, u32 filters, Barrier done) {
  done.arrive_and_expect_tx(FILTER_BYTES);
  ROLLED for (int i = 0; i < CHANNEL_BLOCKS * TAPS; ++i) {
    tma_load(filters + i * TAP_BYTES, p.b, done, i / TAPS * 64, Share(p, 0).n, i % TAPS, 0);
  }
}

DEV void produce(const Params& p, const Share& share, u32 stages, Pipeline<STAGES> pipeline,
                 Barrier filters_ready) {
  ROLLED for (Index flat = share.first; flat < Index(p.tiles); flat += share.stride) {
    const HaloTile tile(p, flat);
    const int x = tile.left - int(p.before[1]), y = tile.top - int(p.before[0]);
    ROLLED for (int block = 0; block < CHANNEL_BLOCKS; ++block, pipeline.advance()) {
      pipeline.producer_acquire();
      pipeline.full().arrive_and_expect_tx(PATCH_BYTES);
      const u32 patch = stages + pipeline.stage * STAGE_BYTES;
      tma_load(patch, p.a, pipeline.full(), 64 * block, x, y, tile.image);
      filters_ready.wait(0);  // nothing starts without them, so later patches must not delay them
    }
  }
}

DEV void wgmma_patch(float (&accum)[SQUARES][TILE_N / 2], u32 patch, u32 filters, int add) {
  const u64 a = matrix_descriptor(patch, PATCH_WIDTH * ROW_BYTES), b = matrix_descriptor(filters);
  wgmma_fence();
  UNROLL for (int tap = 0; tap < TAPS; ++tap) {
    UNROLL for (int k = 0; k < K_STEPS; ++k) {
      UNROLL for (int square = 0; square < SQUARES; ++square) {
        const int y = square % DOWN * 8 + tap / TAPS_ACROSS * DILATION_DOWN;
        const int x = square / DOWN * 8 + tap % TAPS_ACROSS * DILATION_ACROSS;
        wgmma(accum[square], a + ((y * PATCH_WIDTH + x) * ROW_BYTES + 32 * k) / 16,
              b + (tap * TAP_BYTES + 32 * k) / 16, add | tap | k);
      }
    }
  }
  wgmma_commit_group();
  wgmma_wait_group<0>();
  fence_operands(accum);
}

DEV void consume(const Params& p, const Share& share, u32 stages, Pipeline<STAGES> pipeline,
                 u32 filters, Barrier filters_ready, char* staging) {
  constexpr bool HAS_ROOM = SQUARES * TILE_N <= 128;
  float accum[SQUARES][TILE_N / 2];
  Summary<TILE_N> summary;
  ROLLED for (Index flat = share.first; flat < Index(p.tiles); flat += share.stride) {
    const HaloTile tile(p, flat);
    const auto rows = [&](int square) { return SquareRows(p, tile, square); };
    decltype(prefetch_epilogue<TILE_N, HAS_ROOM>(p, rows(0), 0)) fetched[SQUARES];
    UNROLL for (int square = 0; square < SQUARES; ++square) {
      fetched[square] = prefetch_epilogue<TILE_N, HAS_ROOM>(p, rows(square), share.n);
    }
    filters_ready.wait(0);
    ROLLED for (int block = 0; block < CHANNEL_BLOCKS; ++block, pipeline.advance()) {
      pipeline.consumer_wait();
      const u32 patch = stages + pipeline.stage * STAGE_BYTES;
      wgmma_patch(accum, patch, filters + block * TAPS * TAP_BYTES, block);
      if (threadIdx.x % 128 == 0) pipeline.empty().arrive();
    }
    UNROLL for (int square = 0; square < SQUARES; ++square) {
      run_epilogue<TILE_N>(p, rows(square), share.n, accum[square], fetched[square], staging,
                           summary);
    }
  }
  summary.write<4 * CONSUMERS>(p, Share(p, 0).first, share.n, staging);
}

extern "C" __global__ __launch_bounds__(THREADS, 1)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  char* const memory = aligned_shared_memory();
  char* const staging = memory + FILTER_BYTES + CONSUMERS * STAGES * STAGE_BYTES;
  const u32 filters = shared_address(memory);
  const u32 barriers = shared_address(staging + 4 * CONSUMERS * STAGING_BYTES);
  const auto stages_of = [&](int consumer) {
    return filters + FILTER_BYTES + consumer * STAGES * STAGE_BYTES;
  };
  const auto pipeline_of = [&](int consumer) {
    return Pipeline<STAGES>{barriers + consumer * Pipeline<STAGES>::BARRIER_BYTES};
  };
  const Barrier filters_ready{pipeline_of(CONSUMERS).barriers};
  if (threadIdx.x == 0) {
    prefetch_tensormap(p.a);
    prefetch_tensormap(p.b);
    UNROLL for (int consumer = 0; consumer < CONSUMERS; ++consumer) pipeline_of(consumer).init(1);
    filters_ready.init(1);
  }
  publish_barriers();
  grid_dependency_sync(independent_blocks);

  const int role = warpgroup();
  if (role == CONSUMERS) {
    become_producer();
    const int warp = threadIdx.x / 32 % 4;
    if (threadIdx.x % 32 > 0) return;
    if (warp == CONSUMERS) load_filters(p, filters, filters_ready);
    if (warp < CONSUMERS) {
      produce(p, Share(p, warp), stages_of(warp), pipeline_of(warp), filters_ready);
    }
  } else {
    become_consumer();
    char* const mine = staging + threadIdx.x / 32 * STAGING_BYTES;
    consume(p, Share(p, role), stages_of(role), pipeline_of(role), filters, filters_ready, mine);
  }
}
