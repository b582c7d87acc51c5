// A product with weights of 4 or 8 bits, on Hopper; see narrow_weights.cuh. The weights are wgmma's
// `a`, the operand that may come from registers. So the problem is transposed: each consumer has 64
// rows of weights, and TOKENS columns.

constexpr int ROWS = 64 * CONSUMERS, STAGE_K = 8 * ROW_BYTES / BITS, X_SLABS = STAGE_K / 64;
constexpr int W_BYTES = ROWS * ROW_BYTES, X_PITCH = TOKENS * ROW_BYTES;
constexpr int STAGE_BYTES = W_BYTES + X_SLABS * X_PITCH;
constexpr int SPANS = STAGE_K / SPAN, UNIT = math::min(SPAN, 64);  // of K, decoded at once

using Sums = float[TOKENS / 2];
using Unit = Array<Array<u32, 4>, UNIT / 16>;

// Those that share their weights follow one another.
struct WorkTile {
  Index row, token, split, first_k;

  DEV WorkTile(const Params& p, Index flat) {
    token = p.token_tiles.divmod(flat) * TOKENS;
    row = p.row_tiles.divmod(flat) * ROWS;
    split = flat, first_k = split * Index(p.steps) * STAGE_K;
  }
};

template <class Visit> DEV void each_tile(const Params& p, Visit visit) {
  ROLLED for (Index flat = blockIdx.x; flat < Index(p.tiles); flat += gridDim.x) {
    visit(WorkTile(p, flat));
  }
}

DEV void produce(const Params& p, u32 stages, Pipeline<STAGES> pipeline) {
  each_tile(p, [&](const WorkTile& tile) {
    ROLLED for (int step = 0; step < int(p.steps); ++step, pipeline.advance()) {
      const u32 stage = stages + pipeline.stage * STAGE_BYTES;
      const int k = tile.first_k + step * STAGE_K;
      pipeline.producer_acquire();
      pipeline.full().arrive_and_expect_tx(p.stage_bytes);
      tma_load(stage, p.w, pipeline.full(), k / (8 / BITS), tile.row, 0, 0);
      UNROLL for (int slab = 0; slab < X_SLABS; ++slab) {
        const u32 target = stage + W_BYTES + slab * X_PITCH;
        tma_load(target, p.x, pipeline.full(), k + 64 * slab, tile.token, 0, 0);
      }
    }
  });
}

// A stage's, for a warp's 16 rows. Its two halves take every other span.
struct StageFactors {
  Factors own[(SPANS + 1) / 2];

  DEV StageFactors(const Params& p, Index top, Index k) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int span = 0; span < SPANS; span += 2) {
      own[span / 2].fetch(p, top + lane % 16, k + (span + lane / 16) * SPAN);
    }
  }

  DEV void apply(int span, const Sums& sums, const Sums& x_sums, Sums& totals) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Factors row = own[span / 2].of_lane(span % 2 * 16 + 8 * half + threadIdx.x % 32 / 4);
      UNROLL for (int i = 0; i < TOKENS / 2; ++i) {
        if (i / 2 % 2 == half) totals[i] = row.added(totals[i], sums[i], x_sums[i]);
      }
    }
  }
};

// The weights from `first` on in the stage. The four lanes of a row read the same vectors, and each
// takes one pair of every eight weights.
DEV Unit decode_unit(const Params& p, const char* w, int first, Index top, Index k) {
  const int lane = threadIdx.x % 32, place = lane % 4;
  Unit unit;
  UNROLL for (int at = 0; at < UNIT; at += 128 / BITS) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + lane / 4, vector = (first + at) * BITS / 128 ^ lane / 4;
      const auto bits = *reinterpret_cast<const Bits<float, 4>*>(w + row * ROW_BYTES + 16 * vector);
      Pairs pairs;
      UNROLL for (int i = 0; i < PAIRS; ++i) {
        if constexpr (BITS == 4) {
          const u32 spread = __byte_perm(bits.words[i], 0, 0x4440 | place) * 0x1001;
          pairs[i] = decode_pair(HIGH_FIRST ? __byte_perm(spread, 0, 0x1032) : spread);
        } else {
          const u32 selector = 0x100 + 0x202 * place;
          pairs[i] = decode_pair(__byte_perm(bits.words[2 * i], bits.words[2 * i + 1], selector));
        }
      }
      pairs = by_formula(p, pairs, top + row, k + first);
      UNROLL for (int i = 0; i < PAIRS; ++i) unit[at / 16 + i / 2][i % 2 * 2 + half] = pairs[i];
    }
  }
  return unit;
}

// Each unit is decoded while the tensor cores have the one before it.
DEV void add_stage(const Params& p, const char* w, u32 x, Index top, Index k,
                   const StageFactors& factors, Sums& totals) {
  Sums sums, x_sums;
  const auto finish_span = [&](int span) {
    wgmma_wait_group<0>();
    fence_operands(HAS_FACTORS ? sums : totals);
    if (WEIGHTS == AFFINE) fence_operands(x_sums);
    if (HAS_FACTORS) factors.apply(span, sums, x_sums, totals);
  };
  UNROLL for (int first = 0; first < STAGE_K; first += UNIT) {
    Unit unit = decode_unit(p, w, first, top, k);
    UNROLL for (auto& fragment : unit.items) {  // so that decoding stays ahead of the wait
      UNROLL for (u32& word : fragment.items) asm volatile("" : "+r"(word) :: "memory");
    }
    if (HAS_FACTORS && first > 0 && first % SPAN == 0) finish_span(first / SPAN - 1);
    wgmma_fence();
    UNROLL for (int at = first; at < first + UNIT; at += 16) {
      const u64 b = matrix_descriptor(x) + (at / 64 * X_PITCH + at % 64 * 2) / 16;
      const int adds = !HAS_FACTORS || at % SPAN > 0;
      wgmma(HAS_FACTORS ? sums : totals, unit[(at - first) / 16].items, b, adds);
      if (WEIGHTS == AFFINE) wgmma(x_sums, {ONES, ONES, ONES, ONES}, b, adds);
    }
    wgmma_commit_group();
  }
  finish_span(SPANS - 1);
}

DEV void consume(const Params& p, const char* stages, Pipeline<STAGES> pipeline, char* staging) {
  const int own_top = threadIdx.x / 32 * 16;
  each_tile(p, [&](const WorkTile& tile) {
    const Index top = tile.row + own_top;
    const MatrixRows rows{tile.split * Index(p.m), top, Index(p.m)};
    StageFactors upcoming(p, top, tile.first_k);
    const auto fetched = prefetch_epilogue<TOKENS, TOKENS <= 32>(p, rows, tile.token);
    Sums totals = {};
    ROLLED for (int step = 0; step < int(p.steps); ++step, pipeline.advance()) {
      const char* stage = stages + pipeline.stage * STAGE_BYTES;
      const Index k = tile.first_k + step * STAGE_K;
      const StageFactors factors = upcoming;
      upcoming = StageFactors(p, top, k + STAGE_K);
      pipeline.consumer_wait();
      const u32 x = shared_address(stage) + W_BYTES;
      add_stage(p, stage + own_top * ROW_BYTES, x, top, k, factors, totals);
      __syncwarp();
      if (threadIdx.x % 32 == 0) pipeline.empty().arrive();
    }
    run_epilogue<TOKENS>(p, rows, tile.token, totals, fetched, staging);
  });
}

extern "C" __global__ __launch_bounds__(128 * CONSUMERS + 32, BLOCKS_PER_SM)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  char* const stages = aligned_shared_memory();
  char* const staging = stages + STAGES * STAGE_BYTES;
  const Pipeline<STAGES> pipeline{shared_address(staging + 4 * CONSUMERS * STAGING_BYTES)};
  if (threadIdx.x == 0) {
    pipeline.init(4 * CONSUMERS);  // each warp reads its weights by itself
  } else if (threadIdx.x == 128 * CONSUMERS) {  // weights can travel while the last kernel ends
    const WorkTile tile(p, blockIdx.x);
    prefetch_tensormap(p.x);
    ROLLED for (int step = 0; step < int(p.prefetched); ++step) {
      tma_prefetch(p.w, tile.first_k / (8 / BITS) + step * ROW_BYTES, tile.row, 0, 0);
    }
  }
  publish_barriers();
  grid_dependency_sync(independent_blocks);
  if (warpgroup() < CONSUMERS) {
    consume(p, stages, pipeline, staging + threadIdx.x / 32 * STAGING_BYTES);
  } else if (threadIdx.x % 128 == 0) {
    produce(p, shared_address(stages), pipeline);
  }
}
