// A product with weights of 4 or 8 bits, on mma.sync from Ampere on; see narrow_weights.cuh. The
// weights are the MMA's `a`, so that tokens lie along its N, which comes in eights.
//
// A block takes TOKENS by 32 x WARPS_N columns. Each warp has 32 columns, and one CHUNK of each
// stage's K. A thread takes the weights of a word, and the same K of x, so K is permuted.

constexpr int THREADS = 32 * WARPS_N * WARPS_K, COLUMNS = 32 * WARPS_N, OCTETS = TOKENS / 8;
constexpr int CHUNK = 128, SPANS = CHUNK / SPAN, STAGE_K = CHUNK * WARPS_K;
constexpr int VECTOR_K = 128 / BITS;  // in 16 bytes of weights
// The padding spreads each load of a warp over all banks.
constexpr int W_PITCH = STAGE_K * BITS / 8 + 16, X_PITCH = 2 * STAGE_K + 2 * VECTOR_K;
constexpr int STAGE_BYTES = COLUMNS * W_PITCH + TOKENS * X_PITCH;

using Sums = float[2][OCTETS][4];

// A chunk's, for the lane's own one of the warp's columns.
struct ChunkFactors {
  Factors own[SPANS];

  DEV ChunkFactors(const Params& p, Index column, Index k) {
    UNROLL for (int i = 0; i < SPANS; ++i) own[i].fetch(p, column + threadIdx.x % 32, k + i * SPAN);
  }
};

// A block's threads copy ROWS of BYTES each, with zeros for what does not exist.
template <int ROWS, int BYTES, int PITCH> struct Copier {
  static constexpr int VECTORS = BYTES / 16, ROWS_A_TURN = THREADS / VECTORS;
  static_assert(THREADS % VECTORS == 0);

  const char* first;
  i64 step;
  int rows, length;  // that remain from this thread's first vector

  static DEV int row() { return threadIdx.x / VECTORS; }
  static DEV int byte() { return threadIdx.x % VECTORS * 16; }

  DEV Copier(const void* matrix, i64 pitch, Index top, Index count, Index bytes)
      : first(static_cast<const char*>(matrix) + (top + row()) * pitch + byte()),
        step(ROWS_A_TURN * pitch),
        rows(math::min<Index>(count - top, ROWS) - row()),
        length(bytes - byte()) {}

  DEV void fetch(char* target, int number) const {
    const char* source = first + number * BYTES;
    UNROLL for (int top = 0; top < ROWS; top += ROWS_A_TURN, source += step) {
      if (ROWS % ROWS_A_TURN && top + row() >= ROWS) break;
      const bool exists = (top < rows) & (number * BYTES < length);
      cp_async<16>(target + (top + row()) * PITCH + byte(), source, exists);
    }
  }

  DEV void prefetch(int number) const {
    UNROLL for (int turn = 0; turn * ROWS_A_TURN < ROWS; ++turn) {
      if (turn * ROWS_A_TURN >= rows || number * BYTES >= length || byte() % 32) break;
      asm volatile("prefetch.global.L2 [%0];" :: "l"(first + number * BYTES + turn * step));
    }
  }
};

DEV Pairs decode(u32 word) {
  const u32 first = HIGH_FIRST ? word >> 4 : word, second = HIGH_FIRST ? word : word >> 4;
  Pairs pairs;
  UNROLL for (int i = 0; i < PAIRS; ++i) {
    if (BITS == 4) pairs[i] = decode_pair(__byte_perm(first, second, 0x400 + 0x101 * i));
    else pairs[i] = decode_pair(__byte_perm(word, 0, 0x100 + 0x202 * i));
  }
  return pairs;
}

// A warp's span. `w` and `x` are this lane's rows in the stage. AFFINE, it also sums x alone.
DEV void multiply(const Params& p, u32 w, const char* x, Index column, Index k, Sums& sums,
                  float (&x_sums)[OCTETS][4]) {
  using Registers = Array<u32, 4>;
  UNROLL for (int vector = 0; vector < SPAN / VECTOR_K; ++vector) {
    u32 words[4];
    Pairs rows[4];
    ldmatrix(w + 16 * vector, words);
    UNROLL for (int i = 0; i < 4; ++i) {
      rows[i] = by_formula(p, decode(words[i]), column + threadIdx.x % 32 / 4 + 8 * i, k);
    }
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      const char* own = x + 8 * octet * X_PITCH + 2 * VECTOR_K * vector;
      const auto tokens = *reinterpret_cast<const Bits<Stored, 2 * PAIRS>*>(own);
      UNROLL for (int i = 0; i < PAIRS; i += 2) {
        const Registers b{tokens.words[i], 0, tokens.words[i + 1], 0};
        UNROLL for (int tile = 0; tile < 2; ++tile) {
          const Pairs &upper = rows[2 * tile], &lower = rows[2 * tile + 1];
          const Registers a{upper[i], lower[i], upper[i + 1], lower[i + 1]};
          mma_sync<Stored>(sums[tile][octet], a, b, 0);
        }
        if (WEIGHTS == AFFINE) mma_sync<Stored>(x_sums[octet], {ONES, ONES, ONES, ONES}, b, 0);
      }
    }
  }
}

DEV void add_chunk(const Params& p, u32 w, const char* x, Index column, Index k,
                   const ChunkFactors& factors, Sums& totals) {
  UNROLL for (int span = 0; span < SPANS; ++span) {
    const int shift = span * SPAN;
    if (k + shift >= Index(p.k)) break;
    Sums sums = {};
    float x_sums[OCTETS][4] = {};
    multiply(p, w + shift * BITS / 8, x + 2 * shift, column, k + shift, HAS_FACTORS ? sums : totals,
             x_sums);
    UNROLL for (int row = 0; row < 4 && HAS_FACTORS; ++row) {
      const Factors own = factors.own[span].of_lane(threadIdx.x % 32 / 4 + 8 * row);
      UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
        const int at = row % 2 * 2 + i % 2;
        float& total = totals[row / 2][i / 2][at];
        total = own.added(total, sums[row / 2][i / 2][at], x_sums[i / 2][i % 2]);
      }
    }
  }
}

// Adds up the warps' totals in the order of K, and runs the epilogue.
DEV void finish(const Params& p, const Sums& totals, Index token, Index column, char* shared) {
  const auto all = reinterpret_cast<float(*)[TOKENS][COLUMNS + 4]>(shared);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __syncthreads();
  UNROLL for (int i = 0; i < 8 * OCTETS; ++i) {
    const int tile = i / 4 / OCTETS, octet = i / 4 % OCTETS;
    const int across = warp % WARPS_N * 32 + 16 * tile + i / 2 % 2 * 8 + lane / 4;
    all[warp / WARPS_N][8 * octet + lane % 4 * 2 + i % 2][across] = totals[tile][octet][i % 4];
  }
  __syncthreads();
  ROLLED for (int i = threadIdx.x; i < TOKENS * COLUMNS / 4; i += THREADS) {
    const int down = i / (COLUMNS / 4), across = i % (COLUMNS / 4) * 4;
    const int count = math::min<Index>(4, Index(p.n) - column - across);
    if (token + down >= Index(p.m) || count <= 0) continue;
    float accum[4] = {};
    UNROLL for (int part = 0; part < WARPS_K; ++part) {
      const auto four = *reinterpret_cast<const Bits<float, 4>*>(&all[part][down][across]);
      UNROLL for (int j = 0; j < 4; ++j) accum[j] += four.get(j);
    }
    evaluate(p, Rectangle<1, 4>{{token + down, column + across}, 1, count}, accum);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  extern __shared__ __align__(128) char shared[];
  Index across = blockIdx.x;
  const Index token = p.token_tiles.divmod(across) * TOKENS, column = across * COLUMNS;
  const Copier<COLUMNS, STAGE_K * BITS / 8, W_PITCH> w(p.w, p.w_pitch, column, p.n, p.k * BITS / 8);
  const Copier<TOKENS, 2 * STAGE_K, X_PITCH> x(p.x, p.x_pitch, token, p.m, 2 * p.k);
  // The weights can travel while the kernel before this one ends.
  ROLLED for (int i = 0; i < STAGES && blockIdx.x < p.early_blocks; ++i) w.prefetch(i);
  grid_dependency_sync(independent_blocks);

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int own_top = warp % WARPS_N * 32, own_k = warp / WARPS_N * CHUNK;
  const int steps = (Index(p.k) + STAGE_K - 1) / STAGE_K;
  const auto fetch = [&](int step, int stage) {
    if (step < steps) {
      w.fetch(shared + stage * STAGE_BYTES, step);
      x.fetch(shared + stage * STAGE_BYTES + COLUMNS * W_PITCH, step);
    }
    cp_async_commit();
  };
  ROLLED for (int step = 0; step < STAGES - 1; ++step) fetch(step, step);
  ChunkFactors upcoming(p, column + own_top, own_k);

  const int own_w = (own_top + lane) * W_PITCH + own_k * BITS / 8;
  const int own_x = COLUMNS * W_PITCH + lane / 4 * X_PITCH + 2 * own_k + lane % 4 * 4 * PAIRS;
  Sums totals = {};
  ROLLED for (int step = 0, at = 0; step < steps; ++step, at = at + 1 < STAGES ? at + 1 : 0) {
    const Index k = step * STAGE_K + own_k;
    const ChunkFactors factors = upcoming;
    upcoming = ChunkFactors(p, column + own_top, k + STAGE_K);
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    fetch(step + STAGES - 1, at ? at - 1 : STAGES - 1);
    const char* stage = shared + at * STAGE_BYTES;
    const u32 own_rows = shared_address(stage) + own_w;
    add_chunk(p, own_rows, stage + own_x, column + own_top, k, factors, totals);
  }
  finish(p, totals, token, column, shared);
}
