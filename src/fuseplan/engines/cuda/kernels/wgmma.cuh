// Matmul and convolution on Hopper. A block stays on its multiprocessor and takes tiles in turn,
// STEP_DEPTH elements of depth a step.
//
// PING_PONG: the consumers take alternate tiles, so one's epilogue hides behind the other's
// multiplies. Otherwise each takes half the rows of every tile.
// CLUSTER blocks take tiles one above another. Each loads its share of `b` for all of them.
// KIND says what `a` is: a MATRIX; an IMAGE, whose rows are window positions; or the image of a
// FILTER_GRADIENT, whose depth is the positions, and whose slabs are 64 channels under one tap.
// An operand BY_LINE is contiguous along the depth; any other is transposed by the MMA.

enum Kind { MATRIX, IMAGE, FILTER_GRADIENT };

constexpr int SLABS = TILE_ROWS / 64 / (PING_PONG ? 1 : CONSUMERS);  // of each consumer
constexpr int A_BYTES = TILE_ROWS * ROW_BYTES, STAGE_BYTES = A_BYTES + TILE_COLUMNS * ROW_BYTES;

DEV int first_tile() { return blockIdx.x / CLUSTER; }
DEV int clusters() { return gridDim.x / CLUSTER; }
DEV int cluster_rank() { return blockIdx.x % CLUSTER; }

// BAND rows of tiles are finished together, so that their operands stay in the L2 cache.
// The TMA is slow to fill rows that do not exist, so the last tile moves back to `last_row`. It
// leaves the rows before `own_row` to the tile above.
struct Tile {
  Index row, own_row, column, batch, piece;
  Index rows_before;  // in the epilogue's count, which runs through pieces and batches

  DEV Tile(const Params& p, Index flat) {
    Index band = p.matrix_tiles.peel(flat);
    rows_before = flat * Index(p.row_count);
    batch = p.batches.peel(flat);
    piece = flat;
    const u32 place = p.band_tiles.peel(band);
    const u32 height = least<Index>(BAND, Index(p.row_tiles) - band * BAND);
    own_row = ((band * BAND + place % height) * CLUSTER + cluster_rank()) * TILE_ROWS;
    row = least(own_row, Index(p.last_row));
    column = place / height * TILE_COLUMNS;
  }
};

// A window position as the TMA wants it.
struct Pixel {
  int image;
  Array<int, SPATIAL> corner;

  DEV Pixel(const Params& p, Index flat) {
    UNROLL for (int axis = SPATIAL - 1; axis >= 0; --axis) {
      corner[axis] = p.positions[axis].peel(flat) * int(p.stride[axis]) - int(p.before[axis]);
    }
    image = flat;
  }
};

DEV Array<u16, SPATIAL> tap_shift(const Params& p, Index tap) {
  Array<u16, SPATIAL> shift;
  UNROLL for (int axis = SPATIAL - 1; axis >= 0; --axis) {
    shift[axis] = p.taps[axis].peel(tap) * int(p.dilation[axis]);
  }
  return shift;
}

// This block's share of a tile that SHARERS blocks need. `outer` holds the two slowest
// coordinates: batch axes for a matrix, or a filter's tap.
template <int LINES, bool BY_LINE, int SHARERS>
DEV void load_matrix(u32 target, const TensorMap& map, Barrier done, int line, int depth,
                     const Array<int, 2>& outer) {
  constexpr int SHARE = LINES / SHARERS, BOX = BY_LINE ? SHARE : 64;
  UNROLL for (int i = 0; i < SHARE; i += BOX) {
    const int first = cluster_rank() % SHARERS * SHARE + i;
    const int x = BY_LINE ? depth : line + first, y = BY_LINE ? line + first : depth;
    load_box<SHARERS>(target + first * ROW_BYTES, map, done, x, y, outer[0], outer[1]);
  }
}

template <int KIND> DEV void produce(const Params& p, u32 stages, Ring<STAGES> ring) {
  ROLLED for (Index flat = first_tile(); flat < Index(p.tiles); flat += clusters()) {
    const Tile tile(p, flat);
    Index outer = tile.batch;
    const int inner = p.inner_batch.peel(outer);
    const Array<int, 2> a_batch{inner * int(p.a_batched[0]), int(outer) * int(p.a_batched[1])};
    const Array<int, 2> b_batch{inner * int(p.b_batched[0]), int(outer) * int(p.b_batched[1])};
    const Index row = tile.row;
    const Pixel first_pixel(p, row);

    const Index first_step = tile.piece * Index(p.steps), end = first_step + Index(p.steps);
    ROLLED for (Index step = first_step; step < end; ++step, ring.advance()) {
      const u32 a = stages + ring.stage * STAGE_BYTES;
      const Barrier done = ring.full();
      int depth = STEP_DEPTH * step;
      Array<int, 2> b_outer = b_batch;
      ring.wait_until_empty();
      done.arrive_and_expect(p.stage_bytes);
      if constexpr (KIND == MATRIX) {
        load_matrix<TILE_ROWS, A_BY_LINE, 1>(a, p.a, done, row, depth, a_batch);
      } else if constexpr (KIND == IMAGE) {
        Index tap = step;
        depth = STEP_DEPTH * p.channel_blocks.peel(tap);
        b_outer = {int(p.tap_order[0]) + int(tap) * int(p.tap_order[1]), 0};
        load_pixels(a, p.a, done, depth, first_pixel.corner, first_pixel.image, tap_shift(p, tap));
      } else {
        const Pixel pixel(p, depth);
        UNROLL for (int i = 0; i < TILE_ROWS / 64; ++i) {
          Index tap = least(row / 64 + i, Index(p.slabs) - 1);
          const int channel = 64 * p.channel_blocks.peel(tap);
          const u32 slab = a + i * SLAB_BYTES;
          load_pixels(slab, p.a, done, channel, pixel.corner, pixel.image, tap_shift(p, tap));
        }
      }
      const u32 b = a + A_BYTES;
      load_matrix<TILE_COLUMNS, B_BY_LINE, CLUSTER>(b, p.b, done, tile.column, depth, b_outer);
    }
  }
  // This block's barriers must outlive the other blocks' last arrivals.
  ROLLED for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, ring.advance()) ring.wait_until_empty();
}

// A warp's 16 rows of the slab that starts at `row`.
DEV MatrixRows warp_rows(const Params& p, const Tile& tile, Index row) {
  const int shift = threadIdx.x / 32 % 4 * 16;
  if (KIND != FILTER_GRADIENT) {
    return {tile.rows_before, row + shift, Index(p.row_count), tile.own_row};
  }
  Index tap = row / 64;
  const Index channel = 64 * p.channel_blocks.peel(tap);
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

// Returns the barrier of the last stage, which the multiplies in flight are still reading.
DEV Barrier multiply_tile(float (&sums)[SLABS][TILE_COLUMNS / 2], int steps, u32 a_first,
                          u32 b_first, Ring<STAGES>& ring) {
  // The bytes from one MMA's depth to the next's.
  constexpr int A_STEP = A_BY_LINE ? 32 : 16 * ROW_BYTES, B_STEP = B_BY_LINE ? 32 : 16 * ROW_BYTES;
  Barrier last_used{};
  ROLLED for (int step = 0; step < steps; ++step, ring.advance()) {
    const u64 a = describe_tile(a_first + ring.stage * STAGE_BYTES);
    const u64 b = describe_tile(b_first + ring.stage * STAGE_BYTES);
    ring.wait_until_full();
    begin_multiplies();
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        const int a_shift = slab * SLAB_BYTES + k * A_STEP;
        multiply(sums[slab], a + a_shift / 16, b + k * B_STEP / 16, step | k);
      }
    }
    commit_multiplies();
    wait_for_multiplies<1>();  // so the step before this one has been read
    if (step > 0) release(last_used);
    last_used = ring.empty();
  }
  return last_used;
}

DEV void consume(const Params& p, int consumer, u32 stages, Ring<STAGES> ring, char* staging) {
  constexpr bool HAS_ROOM = SLABS * TILE_COLUMNS <= 128;
  const int steps = p.steps, first_row = PING_PONG ? 0 : consumer * SLABS * 64;
  const Index tiles = p.tiles, stride = clusters() * (PING_PONG ? CONSUMERS : 1);
  const Index first = first_tile() + (PING_PONG ? consumer * clusters() : 0);
  float sums[SLABS][TILE_COLUMNS / 2];
  Summary<TILE_COLUMNS> summary;

  if (PING_PONG) ring.skip(consumer * steps);
  ROLLED for (Index flat = first; flat < tiles; flat += stride) {
    const Tile tile(p, flat);
    const auto rows = [&](int slab) {
      return warp_rows(p, tile, tile.row + first_row + 64 * slab);
    };
    decltype(look_ahead<TILE_COLUMNS, HAS_ROOM>(p, rows(0), 0)) fetched[SLABS];
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      fetched[slab] = look_ahead<TILE_COLUMNS, HAS_ROOM>(p, rows(slab), tile.column);
    }

    if (PING_PONG && flat != first_tile()) wait_for_turn(consumer);
    const u32 a = stages + first_row * ROW_BYTES;
    const Barrier last_used = multiply_tile(sums, steps, a, stages + A_BYTES, ring);
    if (PING_PONG && flat + clusters() < tiles) pass_turn(consumer);
    wait_for_multiplies<0>();
    settle(sums);
    release(last_used);
    if (PING_PONG) ring.skip(steps);

    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      finish_rows<TILE_COLUMNS>(p, rows(slab), tile.column, sums[slab], fetched[slab], staging,
                                summary);
    }
  }
  const Tile own(p, first_tile());  // with statistics, all of a block's tiles lie below this one
  summary.write<4 * CONSUMERS>(p, own.own_row / TILE_ROWS, own.column, staging);
}

extern "C" __global__ __launch_bounds__(384, 1) CLUSTER_DIMS
void kernel(const __grid_constant__ Params p) {
  char* const stages = aligned_shared_memory();
  char* const staging = stages + STAGES * STAGE_BYTES;
  const Ring<STAGES> ring{shared_address(staging + 4 * CONSUMERS * STAGING_BYTES)};
  if (threadIdx.x == 0) {
    prefetch_map(p.a);
    prefetch_map(p.b);
    ring.start((PING_PONG ? 1 : CONSUMERS) * CLUSTER);
  }
  publish_barriers<CLUSTER>();
  wait_for_earlier_kernels();

  const int role = warpgroup();
  if (role == CONSUMERS) {
    become_producer();
    if (threadIdx.x % 128 == 0) produce<KIND>(p, shared_address(stages), ring);
  } else {
    become_consumer();
    consume(p, role, shared_address(stages), ring, staging + threadIdx.x / 32 * STAGING_BYTES);
  }
}
