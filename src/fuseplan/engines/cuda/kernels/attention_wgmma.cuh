// Attention on Hopper, after FlashAttention-3 (Shah et al., 2024). A block stays on its
// multiprocessor. One warp loads through the TMA, and each consumer has 64 of a tile's rows.
//
// Forward, a step's softmax runs while the last one's P v does. The consumers also take turns to
// start their matmuls, so that one's softmax hides behind another's matmuls.

constexpr int OWN_OPERANDS = ADDS_DS ? 2 : 1;
// The threads that arrive at a stage's barriers. BY_KEYS, each writes or reads statistics there.
constexpr int WRITERS = BY_KEYS ? 32 : 1, READERS = BY_KEYS ? 4 : 1;

// ROWS of an operand in shared memory, in slabs of 128 bytes. A channel is WIDTH bytes.
template <int ROWS, int CHANNELS, int WIDTH = 2> struct Slabs {
  static constexpr int LENGTH = CHANNELS * WIDTH;
  static constexpr int COUNT = (LENGTH + ROW_BYTES - 1) / ROW_BYTES, PITCH = ROWS * ROW_BYTES;
  static constexpr int BYTES = COUNT * PITCH;

  u32 address;

  DEV void load(const Params& p, int operand, Barrier done, int batch, int head, int row) const {
    head *= int(p.by_head[operand]), batch *= int(p.by_batch[operand]);
    UNROLL for (int slab = 0; slab < COUNT; ++slab) {
      const int channel = ROW_BYTES / WIDTH * slab;
      tma_load(address + slab * PITCH, p.maps[operand], done, channel, row, head, batch);
    }
  }

  // For the k-th 32 bytes of channels, and for the k-th 16 rows.
  DEV u64 along_channels(int k) const {
    return matrix_descriptor(address) + (k / 4 * PITCH + k % 4 * 32) / 16;
  }

  DEV u64 along_rows(int k) const {
    return matrix_descriptor(address, 8 * ROW_BYTES, PITCH) + k * ROW_BYTES;
  }

  DEV void clear_from(int row, int consumer) const {
    if (STREAMED_ENDS != WHOLE) clear_rows<COUNT, ROWS>(address, row, 1 + CONSUMERS + consumer);
  }
};

// A step of an FP8 v: one slab, with a row for each channel, and perhaps keys to spare.
struct Transposed : Slabs<VALUE_SIZE, ROW_BYTES, 1> {
  DEV void load(const Params& p, int operand, Barrier done, int batch, int head, int key) const {
    head *= int(p.by_head[operand]), batch *= int(p.by_batch[operand]);
    tma_load(address, p.maps[operand], done, key, 0, head, batch);
  }

  DEV u64 along_rows(int k) const { return along_channels(k); }
};

using OwnFirst = Slabs<OWN, SIZE, KEY_BYTES>;
using OwnSecond = Slabs<OWN, VALUE_SIZE>;
using First = Slabs<STEP, SIZE, KEY_BYTES>;
using Second = Either<is_fp8<Stored>, Transposed, Slabs<STEP, VALUE_SIZE>>;

constexpr int OWN_BYTES = OwnFirst::BYTES + (OWN_OPERANDS > 1 ? OwnSecond::BYTES : 0);
constexpr int STAGE_BYTES = math::max(First::BYTES, Second::BYTES);

// Each stage holds one streamed operand. They alternate.
struct Pipelines {
  char* const start = aligned_shared_memory();
  char* const staging = start + OWN_STAGES * OWN_BYTES + STAGES * STAGE_BYTES;
  char* const biases = staging + 4 * CONSUMERS * STAGING_BYTES;
  Statistic* const statistics =
      reinterpret_cast<Statistic*>(biases + HAS_STAGED * 4 * CONSUMERS * BiasMatrix::BYTES);
  Pipeline<OWN_STAGES> own{shared_address(statistics + BY_KEYS * STAGES * STEP)};
  Pipeline<STAGES> streamed{own.barriers + own.BARRIER_BYTES};

  DEV u32 own_address() const { return shared_address(start) + own.stage * OWN_BYTES; }

  DEV u32 address() const {
    return shared_address(start) + OWN_STAGES * OWN_BYTES + streamed.stage * STAGE_BYTES;
  }
};

// Blocks go to and fro through the tiles, so that each gets long ones and short ones.
template <class Visit> DEV void each_tile(const Params& p, Visit visit) {
  u32 place = blockIdx.x;
  ROLLED for (Index round = 0; round + place < Index(p.tiles); round += gridDim.x) {
    const WorkTile tile = WorkTile::numbered(p, round + place);
    if (tile.row(p, 0).position < tile.last) visit(tile);
    place = gridDim.x - 1 - place;
  }
}

// A lane loads each BOX rows, which lie in one page.
template <class Operand>
DEV void stream(const Params& p, Pipelines& pipes, int operand, int head, Array<int, 2> at) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
  if (lane == 0) pipes.streamed.full().arrive_and_expect_tx(Operand::BYTES);
  else if (lane < WRITERS) pipes.streamed.full().arrive();
  __syncwarp();
  if (lane < STEP / BOX) {
    const Operand part{pipes.address() + lane * BOX * ROW_BYTES};
    part.load(p, operand, pipes.streamed.full(), at[0], head, at[1]);
  }
  pipes.streamed.advance();
}

DEV void load_own(const Params& p, const WorkTile& tile, Pipelines& pipes) {
  pipes.own.producer_acquire();
  if (threadIdx.x % 32 == 0) {
    const Barrier done = pipes.own.full();
    const int row = tile.row(p, 0).position;
    done.arrive_and_expect_tx(OWN_BYTES);
    OwnFirst{pipes.own_address()}.load(p, 2, done, tile.sequence, tile.head, row);
    if constexpr (OWN_OPERANDS > 1) {
      const OwnSecond second{pipes.own_address() + OwnFirst::BYTES};
      second.load(p, 3, done, tile.sequence, tile.head, row);
    }
  }
  pipes.own.advance();
}

DEV void produce(const Params& p, Pipelines& pipes) {
  const int lane = threadIdx.x % 32;
  each_tile(p, [&](const WorkTile& tile) {
    bool has_own = false;
    ROLLED for (Steps step(p, tile); step.exists(); step.advance(p, tile)) {
      const int head = step.streamed_head(p, tile), first = step.first(tile);
      const auto at = located<PAGED>(p, tile, first + lane % (STEP / BOX) * BOX);
      Array<Statistic, BY_KEYS * (STEP + 31) / 32> fetched;
      UNROLL for (int i = 0; BY_KEYS && i < STEP; i += 32) {
        fetched[i / 32] = Statistic::of(p, tile, {head, first + i + lane});
      }
      pipes.streamed.producer_acquire();
      UNROLL for (int i = 0; BY_KEYS && i < STEP; i += 32) {
        Statistic* own = pipes.statistics + pipes.streamed.stage * STEP;
        if (i + lane < STEP) own[i + lane] = fetched[i / 32];
      }
      stream<First>(p, pipes, 0, head, at);
      if (!has_own) load_own(p, tile, pipes);  // only now, as its stage may be the last to be free
      has_own = true;
      pipes.streamed.producer_acquire();
      stream<Second>(p, pipes, 1, head, at);
    }
  });
}

// Starts on own times streamed, transposed.
template <class Own, class Streamed>
DEV void start_products(Scores& s, Own own, const Streamed& streamed) {
  UNROLL for (int k = 0; k < Own::LENGTH / 32; ++k) {
    wgmma(s, own.along_channels(k), streamed.along_channels(k), k > 0);
  }
}

template <class Operand>
DEV void start_adding(float (&accum)[COLUMNS / 2], const Packed& weights, Operand streamed) {
  UNROLL for (int k = 0; k < sizeof(Packed) / 16; ++k) {
    wgmma(accum, weights[k].items, streamed.along_rows(k));
  }
}

// A stage that a consumer reads, once it is full.
template <class Operand> struct Taken : Operand {
  Pipeline<STAGES> place;

  static DEV Taken next(Pipelines& pipes) {
    const Taken taken{{pipes.address()}, pipes.streamed};
    pipes.streamed.advance();
    return taken;
  }

  DEV void wait() const { place.consumer_wait(); }

  DEV void release() const {
    if (BY_KEYS) __syncwarp();
    if (threadIdx.x % (128 / READERS) == 0) place.empty().arrive();
  }
};

struct Consumer {
  const Params& p;
  Pipelines& pipes;
  const int number;
  const float scale = scale_of(p);

  DEV u32 own_rows() const { return pipes.own_address() + number * SLAB_BYTES; }

  DEV void release_own() {
    if (threadIdx.x % 128 == 0) pipes.own.empty().arrive();
    pipes.own.advance();
  }

  DEV void wait_for_turn() const {
    asm volatile("bar.sync %0, 256;" :: "r"(1 + number) : "memory");
  }

  DEV void pass_turn() const {
    const int next = number + 1 < CONSUMERS ? number + 1 : 0;
    asm volatile("bar.arrive %0, 256;" :: "r"(1 + next) : "memory");
  }

  DEV void start_scores(Scores& s, const Taken<First>& k) const {
    k.wait();
    wait_for_turn();
    wgmma_fence();
    start_products(s, OwnFirst{own_rows()}, k);
    wgmma_commit_group();
  }

  DEV void start_values(Accum& accum, const Packed& weights, const Taken<Second>& v) const {
    wgmma_fence();
    start_adding(accum[0], weights, v);
    wgmma_commit_group();
  }

  DEV void forward(const WorkTile& tile, Steps step, WarpRows& rows, Accum& accum) {
    Scores s;
    Packed weights;
    auto k = Taken<First>::next(pipes);
    rows.fetch(p, tile, step);
    start_scores(s, k);
    pass_turn();
    wgmma_wait_group<0>();
    fence_operands(s);
    k.release();
    rows.exponentiate(p, tile, step, scale, s);
    pack(s, weights);

    auto v = Taken<Second>::next(pipes);
    v.wait();
    int room = tile.streamed.end - step.first(tile);
    ROLLED for (step.advance(p, tile); step.exists(); step.advance(p, tile)) {
      k = Taken<First>::next(pipes);
      rows.fetch(p, tile, step);
      start_scores(s, k);
      start_values(accum, weights, v);
      pass_turn();
      wgmma_wait_group<1>();
      fence_operands(s);
      k.release();
      const auto shrinks = rows.exponentiate(p, tile, step, scale, s);
      fence_operands(s);
      // This wait's loop also keeps the assembler from moving the next one above the softmax.
      const auto upcoming = Taken<Second>::next(pipes);
      upcoming.wait();
      wgmma_wait_group<0>();
      fence_operands(accum);
      v.release();
      rows.shrink(accum, shrinks);
      pack(s, weights);
      v = upcoming;
      room = tile.streamed.end - step.first(tile);
    }

    release_own();
    v.clear_from(room, number);
    start_values(accum, weights, v);
    wgmma_wait_group<0>();
    fence_operands(accum);
    v.release();
  }

  DEV void backward(const WorkTile& tile, Steps step, WarpRows& rows, Accum& accum) {
    ROLLED for (; step.exists(); step.advance(p, tile)) {
      const auto first = Taken<First>::next(pipes);
      const auto second = Taken<Second>::next(pipes);
      rows.fetch(p, tile, step);
      first.wait();
      second.wait();
      first.clear_from(tile.streamed.end - step.first(tile), number);
      second.clear_from(tile.streamed.end - step.first(tile), number);

      Scores s, dp;
      wgmma_fence();
      start_products(s, OwnFirst{own_rows()}, first);
      if constexpr (ADDS_DS) start_products(dp, OwnSecond{own_rows() + OwnFirst::BYTES}, second);
      wgmma_commit_group();
      wgmma_wait_group<0>();
      fence_operands(s);
      if constexpr (ADDS_DS) fence_operands(dp);
      // It has arrived. But without this loop, the assembler would hash all scores early and spill.
      if (HAS_FACTOR && BY_KEYS) first.wait();

      rows.differentiate(p, tile, step, scale, pipes.statistics + first.place.stage * STEP, s, dp);
      Packed weights, gradients;
      if constexpr (ADDS_P) pack(s, weights);
      if constexpr (ADDS_DS) pack(dp, gradients);
      wgmma_fence();
      if constexpr (ADDS_DS) start_adding(accum[0], gradients, first);
      if constexpr (ADDS_P) start_adding(accum[ADDS_DS], weights, second);
      wgmma_commit_group();
      wgmma_wait_group<0>();
      fence_operands(accum);
      first.release();
      second.release();
    }
    release_own();
  }

  DEV void run() {
    const int warp = threadIdx.x / 32;
    if (!BACKWARD && number == CONSUMERS - 1) pass_turn();
    each_tile(p, [&](const WorkTile& tile) {
      WarpRows rows;
      rows.start(p, tile, 16 * warp);
      rows.bias = {pipes.biases + warp * BiasMatrix::BYTES};
      Accum accum = {};
      if (const Steps step(p, tile); step.exists()) {
        pipes.own.consumer_wait();
        if constexpr (BACKWARD) backward(tile, step, rows, accum);
        else forward(tile, step, rows, accum);
      }
      rows.finish(p, tile, scale, accum, pipes.staging + warp * STAGING_BYTES);
    });
  }
};

extern "C" __global__ __launch_bounds__(128 * CONSUMERS + 128, 1)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  Pipelines pipes;
  if (threadIdx.x == 0) {
    pipes.own.init(CONSUMERS);
    pipes.streamed.init(READERS * CONSUMERS, WRITERS);
    UNROLL for (int i = 0; i < 2 + OWN_OPERANDS; ++i) prefetch_tensormap(p.maps[i]);
  }
  publish_barriers();
  grid_dependency_sync(independent_blocks);

  const int role = warpgroup();
  if (role == CONSUMERS) {
    become_producer();
    if (threadIdx.x % 128 < 32) produce(p, pipes);
  } else {
    become_consumer();
    Consumer{p, pipes, role}.run();
  }
}
