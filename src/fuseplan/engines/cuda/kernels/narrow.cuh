// A product with weights of 4 or 8 bits, on mma.sync from Ampere on. They become 16-bit floats in
// registers only. They are the MMA's `a`, so that tokens lie along its N, which comes in eights.
//
// A block takes TOKENS by 32 x WARPS_N columns. Each warp has 32 columns, and one CHUNK of each
// stage's K. A thread takes the weights of a word, and the same K of x: their order is of no matter.
//
// Scales and the like are the same along a SPAN of K. An AFFINE weight is its code times a scale,
// plus an offset; those are applied to a span's sums. Any other is a FORMULA of its code.

enum Weights { PLAIN, SCALED, AFFINE, FORMULA };

constexpr int THREADS = 32 * WARPS_N * WARPS_K, COLUMNS = 32 * WARPS_N, OCTETS = TOKENS / 8;
constexpr int CHUNK = 128, SPANS = CHUNK / SPAN, STAGE_K = CHUNK * WARPS_K;
constexpr int VECTOR_K = 128 / BITS;  // in 16 bytes of weights
// The padding spreads each load of a warp over all banks.
constexpr int W_PITCH = STAGE_K * BITS / 8 + 16, X_PITCH = 2 * STAGE_K + 2 * VECTOR_K;
constexpr int STAGE_BYTES = COLUMNS * W_PITCH + TOKENS * X_PITCH;

using Sums = float[2][OCTETS][4];

// A column's weights along one span: the site of a formula.
template <int COUNT_, bool PREFETCH = false> struct Span {
  static constexpr int COUNT = COUNT_;

  Array<Index, N_AXES> column;
  Array<Index, K_AXES> group;

  // What lies past an edge repeats the last.
  DEV Span(const Params& p, Index n, Index k)
      : column(unflatten(math::min(n, Index(p.n) - 1), p.n_axes)),
        group(unflatten(p.group.divide(math::min(k, Index(p.k) - 1)), p.k_axes)) {}

  template <class X> DEV Array<typename X::Value, COUNT> load(const X& x) const {
    const auto address = x.base + (x.offset(column) + x.offset(group, N_AXES));
    if constexpr (PREFETCH) asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
    Array<typename X::Value, COUNT> values = {};
    UNROLL for (int i = 0; i < COUNT && !PREFETCH; ++i) values[i] = read_one(address);
    return values;
  }
};

// Those of a chunk, for the lane's own one of the warp's columns.
struct Factors {
  float scales[SPANS], offsets[SPANS];

  template <bool PREFETCH = false> DEV void fetch(const Params& p, Index column, Index k) {
    UNROLL for (int i = 0; i < SPANS && WEIGHTS != PLAIN; ++i) {
      const Span<1, PREFETCH> span(p, column + threadIdx.x % 32, k + i * SPAN);
      const float code = 0;
      scales[i] = weight_at(p, span, &code)[0];
      offsets[i] = offset_at(p, span)[0];
    }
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

DEV Pairs by_formula(const Params& p, const Pairs& codes, Index column, Index k) {
  float values[2 * PAIRS];
  UNROLL for (int i = 0; i < 2 * PAIRS; ++i) values[i] = unpack<Stored>(codes[i / 2], i % 2);
  const auto weights = weight_at(p, Span<2 * PAIRS>(p, column, k), values);
  Pairs pairs;
  UNROLL for (int i = 0; i < PAIRS; ++i) pairs[i] = pack_pair<Stored>(weights[2 * i], weights[2 * i + 1]);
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
      rows[i] = decode(words[i]);
      if (WEIGHTS == FORMULA) rows[i] = by_formula(p, rows[i], column + threadIdx.x % 32 / 4 + 8 * i, k);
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
        if (WEIGHTS == AFFINE) mma_sync<Stored>(x_sums[octet], Registers{ONES, ONES, ONES, ONES}, b, 0);
      }
    }
  }
}

DEV void add_chunk(const Params& p, u32 w, const char* x, Index column, Index k,
                   const Factors& factors, Sums& totals) {
  UNROLL for (int span = 0; span < SPANS; ++span) {
    const int shift = span * SPAN;
    if (k + shift >= Index(p.k)) break;
    constexpr bool HAS_FACTORS = WEIGHTS == SCALED || WEIGHTS == AFFINE;
    Sums sums = {};
    float x_sums[OCTETS][4] = {};
    multiply(p, w + shift * BITS / 8, x + 2 * shift, column, k + shift, HAS_FACTORS ? sums : totals,
             x_sums);
    UNROLL for (int row = 0; row < 4 && HAS_FACTORS; ++row) {
      const int holder = threadIdx.x % 32 / 4 + 8 * row;
      const float scale = __shfl_sync(~0u, factors.scales[span], holder);
      const float offset = WEIGHTS == AFFINE ? __shfl_sync(~0u, factors.offsets[span], holder) : 0;
      UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
        const int at = row % 2 * 2 + i % 2;
        float& total = totals[row / 2][i / 2][at];
        total = fmaf(sums[row / 2][i / 2][at], scale, total);
        if (WEIGHTS == AFFINE) total = fmaf(x_sums[i / 2][i % 2], offset, total);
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
void kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char shared[];
  Index across = blockIdx.x;
  const Index token = p.token_tiles.divmod(across) * TOKENS, column = across * COLUMNS;
  const Copier<COLUMNS, STAGE_K * BITS / 8, W_PITCH> w(p.w, p.w_pitch, column, p.n, p.k * BITS / 8);
  const Copier<TOKENS, 2 * STAGE_K, X_PITCH> x(p.x, p.x_pitch, token, p.m, 2 * p.k);
  // The weights can travel while the kernel before this one ends.
  ROLLED for (int i = 0; i < STAGES && blockIdx.x < p.early_blocks; ++i) w.prefetch(i);
  grid_dependency_sync();

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int own_top = warp % WARPS_N * 32, own_k = warp / WARPS_N * CHUNK;
  const int steps = (Index(p.k) + STAGE_K - 1) / STAGE_K;
  Factors upcoming;
  const auto fetch = [&](int step, int stage) {
    if (step < steps) {
      w.fetch(shared + stage * STAGE_BYTES, step);
      x.fetch(shared + stage * STAGE_BYTES + COLUMNS * W_PITCH, step);
      Factors{}.fetch<true>(p, column + own_top, step * STAGE_K + own_k);
    }
    cp_async_commit();
  };
  ROLLED for (int step = 0; step < STAGES - 1; ++step) fetch(step, step);
  upcoming.fetch(p, column + own_top, own_k);

  const int own_w = (own_top + lane) * W_PITCH + own_k * BITS / 8;
  const int own_x = COLUMNS * W_PITCH + lane / 4 * X_PITCH + 2 * own_k + lane % 4 * 4 * PAIRS;
  Sums totals = {};
  ROLLED for (int step = 0, at = 0; step < steps; ++step, at = at + 1 < STAGES ? at + 1 : 0) {
    const Index k = step * STAGE_K + own_k;
    const Factors factors = upcoming;
    upcoming.fetch(p, column + own_top, k + STAGE_K);
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    fetch(step + STAGES - 1, at ? at - 1 : STAGES - 1);
    const char* stage = shared + at * STAGE_BYTES;
    add_chunk(p, shared_address(stage) + own_w, stage + own_x, column + own_top, k, factors, totals);
  }
  finish(p, totals, token, column, shared);
}
