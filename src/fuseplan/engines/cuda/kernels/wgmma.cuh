// Matmul and convolution on Hopper. A block stays on its multiprocessor and takes every
// gridDim-th tile, 64 elements of depth a step.
//
// PING_PONG: the consumers take alternate tiles, so one's epilogue hides behind the other's
// multiplies. Otherwise each takes half the rows of every tile.
// KIND says what `a` is: a MATRIX; an IMAGE, whose rows are window positions; or the image of a
// FILTER_GRADIENT, whose depth is the positions, and whose slabs are 64 channels under one tap.
// An operand BY_LINE is contiguous along the depth; any other is transposed by the MMA.

enum Kind { MATRIX, IMAGE, FILTER_GRADIENT };

constexpr int SLABS = TILE_ROWS / 64 / (PING_PONG ? 1 : CONSUMERS);  // of each consumer
constexpr int A_BYTES = TILE_ROWS * ROW_BYTES, STAGE_BYTES = A_BYTES + TILE_COLUMNS * ROW_BYTES;
constexpr int BAND = 8;  // row tiles that are finished together, so that their operands stay in L2

struct Tile {
  Index row, column, batch, piece;
  Index rows_before;  // in the epilogue's count, which runs through pieces and batches

  DEV Tile(const Params& p, Index flat) {
    Index within = p.matrix_tiles.peel(flat);
    rows_before = flat * Index(p.row_count);
    batch = p.batches.peel(flat);
    piece = flat;
    const Index place = p.band_tiles.peel(within);
    const u32 height = least<Index>(BAND, Index(p.row_tiles) - within * BAND);
    row = (within * BAND + u32(place) % height) * TILE_ROWS;
    column = u32(place) / height * TILE_COLUMNS;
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
  UNROLL for (int axis = SPATIAL - 1; axis >= 0; --axis) shift[axis] = p.taps[axis].peel(tap) * int(p.dilation[axis]);
  return shift;
}

// `outer` holds the two slowest coordinates: batch axes for a matrix, or a filter's tap.
template <int LINES, bool BY_LINE>
DEV void load_matrix(u32 target, const TensorMap& map, Barrier done, int line, int depth, const Array<int, 2>& outer) {
  if constexpr (BY_LINE) {
    load_box(target, map, done, depth, line, outer[0], outer[1]);
  } else {
    UNROLL for (int i = 0; i < LINES / 64; ++i) {
      load_box(target + i * SLAB_BYTES, map, done, line + 64 * i, depth, outer[0], outer[1]);
    }
  }
}

template <int KIND> DEV void produce(const Params& p, u32 stages, Ring<STAGES> ring) {
  ROLLED for (Index flat = blockIdx.x; flat < Index(p.tiles); flat += gridDim.x) {
    const Tile tile(p, flat);
    Index outer = tile.batch;
    const int inner = p.inner_batch.peel(outer);
    const Array<int, 2> a_batch{inner * int(p.a_batched[0]), int(outer) * int(p.a_batched[1])};
    const Array<int, 2> b_batch{inner * int(p.b_batched[0]), int(outer) * int(p.b_batched[1])};
    const Pixel first_pixel(p, tile.row);

    const Index first_step = tile.piece * Index(p.steps);
    ROLLED for (Index step = first_step; step < first_step + Index(p.steps); ++step, ring.advance()) {
      const u32 a = stages + ring.stage * STAGE_BYTES, b = a + A_BYTES;
      const Barrier done = ring.full();
      ring.wait_until_empty();
      done.arrive_and_expect(STAGE_BYTES);
      if constexpr (KIND == MATRIX) {
        load_matrix<TILE_ROWS, A_BY_LINE>(a, p.a, done, tile.row, 64 * step, a_batch);
        load_matrix<TILE_COLUMNS, B_BY_LINE>(b, p.b, done, tile.column, 64 * step, b_batch);
      } else if constexpr (KIND == IMAGE) {
        Index tap = step;
        const int channel = 64 * p.channel_blocks.peel(tap);
        load_pixels(a, p.a, done, channel, first_pixel.corner, first_pixel.image, tap_shift(p, tap));
        load_matrix<TILE_COLUMNS, B_BY_LINE>(b, p.b, done, tile.column, channel, {int(tap), 0});
      } else {
        const Pixel pixel(p, 64 * step);
        UNROLL for (int i = 0; i < TILE_ROWS / 64; ++i) {
          Index tap = least(tile.row / 64 + i, Index(p.slabs) - 1);
          const int channel = 64 * p.channel_blocks.peel(tap);
          load_pixels(a + i * SLAB_BYTES, p.a, done, channel, pixel.corner, pixel.image, tap_shift(p, tap));
        }
        load_matrix<TILE_COLUMNS, B_BY_LINE>(b, p.b, done, tile.column, 64 * step, {0, 0});
      }
    }
  }
}

// A warp's 16 rows of the slab that starts at `row`.
DEV MatrixRows warp_rows(const Params& p, const Tile& tile, Index row) {
  const int shift = threadIdx.x / 32 % 4 * 16;
  if constexpr (KIND != FILTER_GRADIENT) return {tile.rows_before, row + shift, Index(p.row_count)};
  Index tap = row / 64;
  const Index channel = 64 * p.channel_blocks.peel(tap);
  const Index channels = row / 64 < Index(p.slabs) ? Index(p.channels) : 0;
  return {tile.rows_before + tap * channels, channel + shift, channels};
}

// Named barriers 1 and 2 pass the tensor cores back and forth between the consumers.
DEV void wait_for_turn(int consumer) { asm volatile("bar.sync %0, 256;" :: "r"(1 + consumer) : "memory"); }
DEV void pass_turn(int consumer) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - consumer) : "memory"); }

DEV void multiply_tile(float (&sums)[SLABS][TILE_COLUMNS / 2], int steps, u32 a_first, u32 b_first, Ring<STAGES>& ring,
                       Barrier& last_used) {
  // The bytes from 16 elements of depth to the next 16.
  constexpr int A_STEP = A_BY_LINE ? 32 : 16 * ROW_BYTES, B_STEP = B_BY_LINE ? 32 : 16 * ROW_BYTES;
  ROLLED for (int step = 0; step < steps; ++step, ring.advance()) {
    const u64 a = describe_tile(a_first + ring.stage * STAGE_BYTES), b = describe_tile(b_first + ring.stage * STAGE_BYTES);
    ring.wait_until_full();
    begin_multiplies();
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        multiply(sums[slab], a + (slab * SLAB_BYTES + k * A_STEP) / 16, b + k * B_STEP / 16, step | k);
      }
    }
    commit_multiplies();
    wait_for_multiplies<1>();  // so the step before this one has been read
    if (step > 0 && threadIdx.x % 128 == 0) last_used.arrive();
    last_used = ring.empty();
  }
}

DEV void consume(const Params& p, int consumer, u32 stages, Ring<STAGES> ring, char* staging) {
  const int steps = p.steps, first_row = PING_PONG ? 0 : consumer * SLABS * 64;
  const Index tiles = p.tiles, stride = Index(gridDim.x) * (PING_PONG ? CONSUMERS : 1);
  float sums[SLABS][TILE_COLUMNS / 2];

  if (PING_PONG) ring.skip(consumer * steps);
  ROLLED for (Index flat = blockIdx.x + (PING_PONG ? consumer * gridDim.x : 0); flat < tiles; flat += stride) {
    const Tile tile(p, flat);
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      prefetch_epilogue<TILE_COLUMNS>(p, warp_rows(p, tile, tile.row + first_row + 64 * slab), tile.column);
    }

    Barrier last_used{};
    if (PING_PONG && flat != blockIdx.x) wait_for_turn(consumer);
    multiply_tile(sums, steps, stages + first_row * ROW_BYTES, stages + A_BYTES, ring, last_used);
    if (PING_PONG && flat + gridDim.x < tiles) pass_turn(consumer);
    wait_for_multiplies<0>();
    settle(sums);
    if (threadIdx.x % 128 == 0) last_used.arrive();
    if (PING_PONG) ring.skip(steps);

    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      const MatrixRows rows = warp_rows(p, tile, tile.row + first_row + 64 * slab);
      finish_rows<TILE_COLUMNS>(p, rows, tile.column, sums[slab], staging);
    }
  }
}

extern "C" __global__ __launch_bounds__(384, 1) void kernel(const __grid_constant__ Params p) {
  char* const stages = aligned_shared_memory();
  char* const staging = stages + STAGES * STAGE_BYTES;
  const Ring<STAGES> ring{shared_address(staging + 4 * CONSUMERS * STAGING_BYTES)};
  if (threadIdx.x == 0) {
    prefetch_map(p.a);
    prefetch_map(p.b);
    ring.start(PING_PONG ? 1 : CONSUMERS);
  }
  publish_barriers();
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
