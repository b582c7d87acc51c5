// Implicit GEMM: what the general contractions share to find a block's tile and load its operands.

// A block computes one tile over one split of K. INTERLEAVED matrices, such as the groups
// of a convolution, share cache lines, so neighbouring blocks take the same tile of each.
struct BlockTile {
  Index batch, m, n, k_begin, k_end;
  Index rows_before;  // in the epilogue's count, which runs through splits and batches

  DEV explicit BlockTile(const Params& p) {
    Index flat = blockIdx.x;
    n = p.n_tiles.divmod(flat) * TILE_N;
    if (INTERLEAVED) batch = p.batches.divmod(flat);
    m = p.m_tiles.divmod(flat) * TILE_M;
    if (!INTERLEAVED) batch = p.batches.divmod(flat);
    rows_before = (flat * Index(p.batches.divisor) + batch) * Index(p.a.mn_size);
    k_begin = flat * Index(p.k_per_split);
    k_end = math::min(k_begin + Index(p.k_per_split), Index(p.k));
  }

  DEV int steps() const { return (k_end - k_begin + TILE_K - 1) / TILE_K; }
};

// Deals a TILE_MN x TILE_K tile out to the threads, in vectors of WIDTH elements that lie along
// K if K_MAJOR, or else along M or N. A thread has several places on each, and locates each once.
template <class Source, int TILE_MN, bool K_MAJOR, int WIDTH> struct Loader {
  using Stored = typename Source::Stored;
  static constexpr int GUARDS = Source::GUARDS;
  static constexpr int MN_WIDTH = K_MAJOR ? 1 : WIDTH, K_WIDTH = K_MAJOR ? WIDTH : 1;
  static constexpr int MN_THREADS =
      K_MAJOR ? THREADS / math::min(32, TILE_K / WIDTH)
              : math::max(THREADS / TILE_K, math::min(TILE_MN / WIDTH, WIDTH > 1 ? 8 : 32));
  static constexpr int K_THREADS = THREADS / MN_THREADS;
  static constexpr int MN_STEP = MN_THREADS * MN_WIDTH;
  static constexpr int K_STEP = K_THREADS * K_WIDTH;
  static constexpr int MN_ITERATIONS = math::max(1, TILE_MN / MN_STEP);
  static constexpr int K_ITERATIONS = TILE_K / K_STEP;
  static constexpr int VECTORS = MN_ITERATIONS * K_ITERATIONS;

  const Source& source;
  int first_mn, first_k;
  int extent;  // of the part of this tile that exists, along M or N
  Array<Place<GUARDS>, MN_ITERATIONS> places;

  DEV Loader(const Source& source, Index batch, Index origin) : source(source) {
    const int thread = threadIdx.x;
    first_mn = (K_MAJOR ? thread / K_THREADS : thread % MN_THREADS) * MN_WIDTH;
    first_k = (K_MAJOR ? thread % K_THREADS : thread / MN_THREADS) * K_WIDTH;
    extent = math::min<Index>(TILE_MN, Index(source.mn_size) - origin);
    const Index start = source.batch.locate(batch).offset;
    UNROLL for (int i = 0; i < MN_ITERATIONS; ++i) {
      const int mn = first_mn + i * MN_STEP;
      places[i] = source.mn.locate(origin + (mn < extent ? mn : 0));
      places[i].offset += start;
      UNROLL for (int g = 0; g < GUARDS; ++g) places[i].shift[g] += Index(source.guard_starts[g]);
    }
  }

  // Calls visit(number, mn, k) for each of this thread's vectors, by its place in the tile.
  template <class Visit> DEV void each(Visit visit) const {
    if (MN_STEP > TILE_MN && first_mn >= TILE_MN) return;
    UNROLL for (int j = 0; j < K_ITERATIONS; ++j) {
      UNROLL for (int i = 0; i < MN_ITERATIONS; ++i) {
        visit(j * MN_ITERATIONS + i, first_mn + i * MN_STEP, first_k + j * K_STEP);
      }
    }
  }

  // As `each`, with two more arguments: the vector's address, and false if it must be zeros.
  template <class Visit> DEV void fetch(Index begin, Index end, Visit visit) const {
    each([&](int number, int mn, int k) {
      const auto& mine = places[number % MN_ITERATIONS];
      const auto along_k = source.k.locate(begin + k);
      bool exists = begin + k < end && mn < extent;
      UNROLL for (int g = 0; g < GUARDS; ++g) {
        using Unsigned = Either<sizeof(Index) == 8, u64, u32>;
        exists &= Unsigned(mine.shift[g] + along_k.shift[g]) < Unsigned(source.guard_sizes[g]);
      }
      visit(number, mn, k, source.base + (mine.offset + along_k.offset), exists);
    });
  }
};

using LoaderA = Loader<decltype(Params::a), TILE_M, A_K_MAJOR, A_WIDTH>;
using LoaderB = Loader<decltype(Params::b), TILE_N, B_K_MAJOR, B_WIDTH>;

// The total of a very long sum's finished blocks, so that no accumulator takes more than
// BLOCK_STEPS steps. It is seldom touched, and volatile keeps it out of the registers.
template <class T, int ROWS, int COLUMNS> struct BlockedAccumulator {
  volatile T totals[BLOCK_STEPS ? ROWS : 1][BLOCK_STEPS ? COLUMNS : 1];
  int steps = 0;

  DEV BlockedAccumulator() {
    each([&](int i, int j) { totals[i][j] = 0; });
  }

  DEV void after_step(T (&accum)[ROWS][COLUMNS]) {
    if (BLOCK_STEPS == 0 || ++steps < BLOCK_STEPS) return;
    steps = 0;
    each([&](int i, int j) {
      totals[i][j] = totals[i][j] + accum[i][j];
      accum[i][j] = 0;
    });
  }

  DEV void finish(T (&accum)[ROWS][COLUMNS]) {
    each([&](int i, int j) { accum[i][j] += totals[i][j]; });
  }

  template <class Visit> DEV void each(Visit visit) {
    if constexpr (BLOCK_STEPS > 0) {
      UNROLL for (int i = 0; i < ROWS; ++i) {
        UNROLL for (int j = 0; j < COLUMNS; ++j) visit(i, j);
      }
    }
  }
};
