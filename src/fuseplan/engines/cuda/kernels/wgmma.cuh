// Matmul and convolution on Hopper. A block stays on its multiprocessor and takes tiles in turn,
// as scheduler.cuh deals them out, TILE_K elements of K a step.
//
// PING_PONG: the consumers take alternate tiles, so one's epilogue hides behind the other's
// main loop. Otherwise they share out the rows of every tile. Blocks with one consumer are small
// enough to share a multiprocessor, which also lets the next kernel start early.
// CLUSTER_M blocks take tiles one above another, and each loads its share of `b` for all of them.
// Or CLUSTER_N blocks take tiles side by side, and share `a` in that way.
// Or CLUSTER_K blocks split the K of a single tile, and add their sums through shared memory.
// KIND says what `a` is: a MATRIX; an IMAGE, whose rows are window positions; or the image of a
// FILTER_GRADIENT, whose K is the positions, and whose slabs are 64 channels under one tap.
// With two PRODUCTS, as in a gate, each has half of the tile's columns and a `b` of its own.
// A K_MAJOR operand is contiguous along K; an MN-major one is transposed by wgmma.

enum Kind { MATRIX, IMAGE, FILTER_GRADIENT };

constexpr int SLABS = TILE_M / 64 / (PING_PONG ? 1 : CONSUMERS);  // of each consumer
constexpr int A_BYTES = TILE_M * ROW_BYTES;
constexpr int STAGE_BYTES = A_BYTES + (B_K_MAJOR ? TILE_N : (TILE_N + 63) & ~63) * ROW_BYTES;
constexpr int OWN_N = TILE_N / PRODUCTS / CLUSTER_K;  // the columns that this block finishes

// A window position as the TMA wants it.
struct Pixel {
  int image;
  Array<int, SPATIAL> corner;

  DEV Pixel(const Params& p, Index flat) {
    UNROLL for (int axis = SPATIAL - 1; axis >= 0; --axis) {
      corner[axis] = p.positions[axis].divmod(flat) * int(p.stride[axis]) - int(p.before[axis]);
    }
    image = flat;
  }
};

DEV Array<u16, SPATIAL> tap_shift(const Params& p, Index tap) {
  Array<u16, SPATIAL> shift;
  UNROLL for (int axis = SPATIAL - 1; axis >= 0; --axis) {
    shift[axis] = p.taps[axis].divmod(tap) * int(p.dilation[axis]);
  }
  return shift;
}

// Loads the operands of one tile, a K tile at a time. With PREFETCH, only into the L2 cache.
template <bool PREFETCH> struct Loader {
  const Params& p;
  const WorkTile tile;
  // An image's groups lie one after another; those of a filter gradient, side by side.
  const Index group_start = tile.batch * Index(p.group_step);
  const Pixel first_pixel{p, group_start + tile.m};
  const Array<int, 2> a_batch = batch(p.a_batched), b_batch = batch(p.b_batched);

  DEV Array<int, 2> batch(const i64 (&moves)[2]) const {
    Index outer = tile.batch;
    const int inner = p.inner_batch.divmod(outer);
    return {inner * int(moves[0]), int(outer) * int(moves[1])};
  }

  // This block's share of a tile that MULTICAST blocks need. `outer` holds the two slowest
  // coordinates: batch axes, or a filter's tap and its group.
  template <int TILE_MN, bool K_MAJOR, int MULTICAST>
  DEV void matrix(u32 target, const TensorMap& map, Barrier done, int mn, int k,
                  const Array<int, 2>& outer) const {
    constexpr int SHARE = TILE_MN / MULTICAST, BOX = K_MAJOR ? SHARE : 64;
    UNROLL for (int i = 0; i < SHARE; i += BOX) {
      const int first = blockIdx.x % MULTICAST * SHARE + i;
      const int x = K_MAJOR ? k : mn + first, y = K_MAJOR ? mn + first : k;
      if constexpr (PREFETCH) tma_prefetch(map, x, y, outer[0], outer[1]);
      else tma_load<MULTICAST>(target + first * ROW_BYTES, map, done, x, y, outer[0], outer[1]);
    }
  }

  DEV void load_a(Index k_tile, u32 a, Barrier done) const {
    if constexpr (KIND == MATRIX) {
      const int k = tile.first_k + TILE_K * k_tile;
      matrix<TILE_M, A_K_MAJOR, CLUSTER_N>(a, p.a, done, tile.m, k, a_batch);
    } else if constexpr (KIND == IMAGE && !PREFETCH) {
      const int k = TILE_K * p.channel_blocks.divmod(k_tile);
      tma_load_im2col(a, p.a, done, k, first_pixel.corner, first_pixel.image, tap_shift(p, k_tile));
    } else if constexpr (!PREFETCH) {
      const Pixel pixel(p, TILE_K * k_tile);
      UNROLL for (int i = 0; i < TILE_M / 64; ++i) {
        Index tap = math::min(tile.m / 64 + i, Index(p.slabs) - 1);
        const int channel = group_start + 64 * p.channel_blocks.divmod(tap);
        const u32 slab = a + i * SLAB_BYTES;
        tma_load_im2col(slab, p.a, done, channel, pixel.corner, pixel.image, tap_shift(p, tap));
      }
    }
  }

  DEV void load_b(Index k_tile, u32 b, Barrier done) const {
    int k = tile.first_k + TILE_K * k_tile;
    Array<int, 2> outer = b_batch;
    if constexpr (KIND == IMAGE) {
      k = TILE_K * p.channel_blocks.divmod(k_tile);
      outer[0] += int(p.tap_order[0]) + int(k_tile) * int(p.tap_order[1]);
    }
    constexpr int WIDTH = TILE_N / PRODUCTS;
    UNROLL for (int i = 0; i < PRODUCTS; ++i) {
      const u32 target = b + i * WIDTH * ROW_BYTES;
      matrix<WIDTH, B_K_MAJOR, CLUSTER_M>(target, p.b[i], done, tile.n, k, outer);
    }
  }
};

// While the kernel before this one ends, the first K tiles can be on their way from memory.
DEV void prefetch_operands(const Params& p) {
  const Loader<true> loader{p, WorkTile(p, first_tile())};
  ROLLED for (int i = 0; i < int(p.prefetched); ++i) {
    loader.load_a(loader.tile.first_k_tile + i, 0, {});
    loader.load_b(loader.tile.first_k_tile + i, 0, {});
  }
}

// With `keeps_b`, all of a block's tiles have the same `b`, and K goes evenly into the stages. So
// after the first lap each stage holds the part of `b` that it needs.
DEV void produce(const Params& p, u32 stages, Pipeline<STAGES> pipeline) {
  bool has_b = false;
  Cursor cursor;
  ROLLED for (Index flat = first_tile(); cursor.seek(p, flat); flat += clusters()) {
    const Loader<false> loader{p, WorkTile(p, flat, cursor)};
    const PickedRows picked(p, loader.tile);
    const Index first = loader.tile.first_k_tile, end = first + loader.tile.k_tiles;
    ROLLED for (Index k_tile = first; k_tile < end; ++k_tile, pipeline.advance()) {
      const u32 a = stages + pipeline.stage * STAGE_BYTES;
      has_b |= pipeline.phase & u32(p.keeps_b);
      pipeline.producer_acquire();
      picked.load(p, k_tile, a, pipeline.full());
      if (PICKS && threadIdx.x % 128 > 0) continue;
      pipeline.full().arrive_and_expect_tx(int(p.a_bytes) + (has_b ? 0 : int(p.b_bytes)));
      if (!PICKS) loader.load_a(k_tile, a, pipeline.full());
      if (!has_b) loader.load_b(k_tile, a + A_BYTES, pipeline.full());
    }
  }
  // This block's barriers must outlive the other blocks' last arrivals, and a thread its copies.
  ROLLED for (int i = 0; (CLUSTER > 1 || PICKS) && i < pipeline.count; ++i, pipeline.advance()) {
    pipeline.producer_acquire();
  }
}

// A warp's 16 rows of the slab that starts at `row`.
DEV MatrixRows warp_rows(const Params& p, const WorkTile& tile, Index row) {
  const int shift = threadIdx.x / 32 % 4 * 16;
  if (KIND != FILTER_GRADIENT) {
    return {tile.rows_before, row + shift, tile.end_m, tile.own_m};
  }
  Index tap = row / 64;
  const Index channel = 64 * p.channel_blocks.divmod(tap);
  const Index channels = row / 64 < Index(p.slabs) ? Index(p.channels) : 0;
  return {tile.rows_before + tap * channels, channel + shift, channels};
}

// Named barriers 1 and 2 pass the tensor cores back and forth between the consumers.
DEV void wait_for_turn(int consumer) {
  asm volatile("bar.sync %0, 256;" :: "r"(1 + consumer) : "memory");
}

DEV void pass_turn(int consumer) {
  asm volatile("bar.arrive %0, 256;" :: "r"(2 - consumer) : "memory");
}

// Tells every producer of the cluster that this consumer has read a stage.
DEV void release(Barrier empty) {
  const int thread = threadIdx.x % 128;
  if (thread >= CLUSTER) return;
  if constexpr (CLUSTER > 1) empty.arrive_in_block(thread);
  else empty.arrive();
}

using Accum = float[SLABS][TILE_N / 2];

// Returns the barrier of the last stage, which the wgmmas in flight are still reading.
template <class Sums>
DEV Barrier mainloop(Sums& accum, const WorkTile& tile, u32 stages, int first_row,
                     Pipeline<STAGES>& pipeline) {
  // The bytes along K from one wgmma to the next.
  constexpr int A_STEP = A_K_MAJOR ? 32 : 16 * ROW_BYTES, B_STEP = B_K_MAJOR ? 32 : 16 * ROW_BYTES;
  Barrier last_used{};
  ROLLED for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, pipeline.advance()) {
    const u32 stage = stages + pipeline.stage * STAGE_BYTES;
    const u64 a = matrix_descriptor(stage + first_row * ROW_BYTES);
    const u64 b = matrix_descriptor(stage + A_BYTES);
    pipeline.consumer_wait();
    if (PICKS) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    if (ENDS == ALONG_K && k_tile == tile.k_tiles - 1) {
      clear_rows<STAGE_BYTES / SLAB_BYTES, TILE_K>(stage, tile.k_left, 3 + warpgroup());
    }
    wgmma_fence();
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        const int a_shift = slab * SLAB_BYTES + k * A_STEP;
        wgmma(accum[slab], a + a_shift / 16, b + k * B_STEP / 16, k_tile | k);
      }
    }
    wgmma_commit_group();
    wgmma_wait_group<1>();  // so the K tile before this one has been read
    if (k_tile > 0) release(last_used);
    last_used = pipeline.empty();
  }
  return last_used;
}

// Tensor cores keep about 14 bits of a sum of FP8 products, so each K tile's is added to `accum`
// in float32, WIDTH columns at a time. Another consumer has the tensor cores meanwhile.
template <int WIDTH>
DEV void promoting_mainloop(const Params& p, Accum& accum, const WorkTile& tile, u32 stages,
                            int first_row, Pipeline<STAGES>& pipeline) {
  constexpr int PARTS = TILE_N / WIDTH;
  BlockScales<SLABS, PARTS> upcoming(p, tile, first_row);
  if (SCALING == BY_K_TILE && tile.k_tiles > 0) upcoming.fetch(p, tile.first_k_tile);
  float sums[WIDTH / 2];
  ROLLED for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, pipeline.advance()) {
    const u32 stage = stages + pipeline.stage * STAGE_BYTES;
    const auto scales = upcoming;
    pipeline.consumer_wait();
    UNROLL for (int turn = 0; turn < SLABS * PARTS; ++turn) {
      const int slab = turn / PARTS, part = turn % PARTS;
      const u64 a = matrix_descriptor(stage + first_row * ROW_BYTES) + slab * SLAB_BYTES / 16;
      const u64 b = matrix_descriptor(stage + A_BYTES) + part * WIDTH * ROW_BYTES / 16;
      fence_operands(sums);
      wgmma_fence();
      UNROLL for (int k = 0; k < 4; ++k) wgmma(sums, a + 2 * k, b + 2 * k, k);
      wgmma_commit_group();
      if (SCALING == BY_K_TILE && turn == 0) upcoming.fetch(p, tile.first_k_tile + k_tile + 1);
      wgmma_wait_group<0>();
      fence_operands(sums);
      if (turn == SLABS * PARTS - 1) release(pipeline.empty());
      UNROLL for (int i = 0; i < WIDTH / 2; ++i) {
        float& total = accum[slab][part * WIDTH / 2 + i];
        const float factor = SCALING == BY_K_TILE ? scales.factor(p, tile, slab, part, i) : 1;
        total = fmaf(sums[i], factor, total);
      }
    }
  }
}

DEV void clear(Accum& accum) {
  UNROLL for (int i = 0; i < SLABS * TILE_N / 2; ++i) accum[i / (TILE_N / 2)][i % (TILE_N / 2)] = 0;
  fence_operands(accum);
}

DEV void scale(const Params& p, Accum& accum, const WorkTile& tile, int first_row) {
  constexpr int COUNT = TILE_N / PRODUCTS / 2;
  BlockScales<SLABS, PRODUCTS> scales(p, tile, first_row);
  scales.fetch(p, 0);
  UNROLL for (int slab = 0; slab < SLABS; ++slab) {
    UNROLL for (int i = 0; i < TILE_N / 2; ++i) {
      accum[slab][i] *= scales.factor(p, tile, slab, i / COUNT, i % COUNT);
    }
  }
}

// Leaves a tile's sums in `accum`. It calls `issued` once the tensor cores have all their work.
template <int WIDTH, class Sums, class Issued>
DEV void multiply(const Params& p, Sums& accum, const WorkTile& tile, u32 stages, int first_row,
                  Pipeline<STAGES>& pipeline, Issued issued) {
  if constexpr (WIDTH > 0) {
    promoting_mainloop<WIDTH>(p, accum, tile, stages, first_row, pipeline);
    issued();
  } else {
    const Barrier last_used = mainloop(accum, tile, stages, first_row, pipeline);
    issued();
    wgmma_wait_group<0>();
    fence_operands(accum);
    if (ENDS == WHOLE || tile.k_tiles > 0) release(last_used);
  }
}

// Leaves the cluster's totals of this block's own columns at the start of `accum`. The sums lie
// in the stages meanwhile, and are added in the order of K.
template <class Rows>
DEV void sum_over_cluster(Accum& accum, char* stages, Rows rows) {
  using Four = Bits<float, 4>;
  const auto slot = [&](int slab, int number) -> Four& {
    const int row = slab * TILE_N / 8 + number;
    return reinterpret_cast<Four*>(stages)[row * CONSUMERS * 128 + threadIdx.x];
  };
  asm volatile("bar.sync 1, %0;" :: "n"(CONSUMERS * 128) : "memory");  // the stages are free
  UNROLL for (int slab = 0; slab < SLABS; ++slab) {
    if (rows(slab).is_empty()) continue;
    UNROLL for (int i = 0; i < TILE_N / 8; ++i) slot(slab, i).set(&accum[slab][4 * i]);
  }
  cluster_arrive();
  cluster_wait();
  UNROLL for (int slab = 0; slab < SLABS; ++slab) {
    if (rows(slab).is_empty()) continue;
    UNROLL for (int rank = 0; rank < CLUSTER_K; ++rank) {
      UNROLL for (int i = 0; i < OWN_N / 8; ++i) {
        const Four part = in_block(slot(slab, cluster_k_rank() * OWN_N / 8 + i), rank);
        float* const total = &accum[slab][4 * i];
        UNROLL for (int j = 0; j < 4; ++j) total[j] = rank ? total[j] + part.get(j) : part.get(j);
      }
    }
  }
  cluster_arrive();
}

DEV void consume(const Params& p, int consumer, char* stages, Pipeline<STAGES> pipeline,
                 char* staging) {
  const int first_row = PING_PONG ? 0 : consumer * SLABS * 64;
  const Index stride = clusters() * (PING_PONG ? CONSUMERS : 1);
  const Index first = first_tile() + (PING_PONG ? consumer * clusters() : 0);
  Accum accum;
  Summary<TILE_N> summary;
  Cursor cursor;

  if (PING_PONG && cursor.seek(p, first_tile())) pipeline.skip(consumer * cursor.k_tiles(p));
  ROLLED for (Index flat = first; cursor.seek(p, flat); flat += stride) {
    const WorkTile tile(p, flat, cursor);
    const bool has_next = PING_PONG && cursor.seek(p, flat + clusters());
    const auto rows = [&](int slab) {
      return warp_rows(p, tile, tile.m + first_row + 64 * slab);
    };
    const Index column = tile.n + cluster_k_rank() * OWN_N;
    decltype(prefetch_epilogue<OWN_N, HAS_ROOM>(p, rows(0), 0)) fetched[SLABS];
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      fetched[slab] = prefetch_epilogue<OWN_N, HAS_ROOM>(p, rows(slab), column);
    }

    if (PROMOTED || ENDS != WHOLE) clear(accum);  // or else the first wgmma overwrites it
    if (PING_PONG && flat != first_tile()) wait_for_turn(consumer);
    multiply<PROMOTED>(p, accum, tile, shared_address(stages), first_row, pipeline, [&] {
      if (has_next) pass_turn(consumer);
    });
    if (PING_PONG) pipeline.skip(cursor.k_tiles(p));
    if (SCALING == AT_END && tile.k_tiles > 0) scale(p, accum, tile, first_row);
    if constexpr (CLUSTER_K > 1) sum_over_cluster(accum, stages, rows);

    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      run_epilogue<OWN_N>(p, rows(slab), column, accum[slab], fetched[slab], staging, summary);
    }
    if constexpr (CLUSTER_K > 1) return cluster_wait();
  }
  // With statistics, all of a block's tiles lie below its first.
  const WorkTile own(p, first_tile());
  summary.write<4 * CONSUMERS>(p, own.own_m / TILE_M, own.n, staging);
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) CLUSTER_DIMS
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  char* const stages = aligned_shared_memory();
  char* const staging = stages + STAGES * STAGE_BYTES;
  const u32 barriers = shared_address(staging + 4 * CONSUMERS * STAGING_BYTES);
  const Pipeline<STAGES> pipeline{barriers, u32(p.stages)};
  if (threadIdx.x == 0) {
    pipeline.init((PING_PONG ? 1 : CONSUMERS) * CLUSTER, 1 + 128 * PICKS);
  } else if (threadIdx.x == CONSUMERS * 128) {
    prefetch_tensormap(p.a);
    UNROLL for (const TensorMap& b : p.b) prefetch_tensormap(b);
    if (ENDS == WHOLE) prefetch_operands(p);
  }
  publish_barriers<CLUSTER>();
  // All blocks take equally long, so the last one's wait is left to its producer's end.
  grid_dependency_sync(independent_blocks ? gridDim.x : 0);

  const int role = warpgroup();
  if (role == CONSUMERS) {
    become_producer();
    if (!PICKS && threadIdx.x % 128 > 0) return;
    produce(p, shared_address(stages), pipeline);
    if (blockIdx.x == independent_blocks) grid_dependency_wait();
  } else {
    become_consumer();
    consume(p, role, stages, pipeline, staging + threadIdx.x / 32 * STAGING_BYTES);
  }
}
