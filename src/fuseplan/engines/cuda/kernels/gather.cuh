// The part of the general contractions that finds a block's tile and gathers its operands.

// A block computes one tile over one piece of the depth. INTERLEAVED matrices, such as the groups
// of a convolution, share cache lines, so neighbouring blocks take the same tile of each.
struct Tile {
  Index batch, row, column, depth_begin, depth_end;
  Index rows_before;  // in the epilogue's count, which runs through pieces and batches

  DEV explicit Tile(const Params& p) {
    Index flat = blockIdx.x;
    column = p.column_tiles.peel(flat) * TILE_COLUMNS;
    if (INTERLEAVED) batch = p.batches.peel(flat);
    row = p.row_tiles.peel(flat) * TILE_ROWS;
    if (!INTERLEAVED) batch = p.batches.peel(flat);
    rows_before = (flat * Index(p.batches.size) + batch) * Index(p.a.line_count);
    depth_begin = flat * Index(p.span);
    depth_end = least(depth_begin + Index(p.span), Index(p.depth));
  }

  DEV int steps() const { return (depth_end - depth_begin + TILE_DEPTH - 1) / TILE_DEPTH; }
};

// Deals a LINES x TILE_DEPTH tile out to the threads, in vectors of WIDTH elements that lie along
// the depth or along the lines. A thread has several lines and depths, and locates each just once.
template <class Source, int LINES, bool ALONG_DEPTH, int WIDTH> struct Loader {
  using Stored = typename Source::Stored;
  static constexpr int GUARDS = Source::GUARDS;
  static constexpr int LINE_WIDTH = ALONG_DEPTH ? 1 : WIDTH, DEPTH_WIDTH = ALONG_DEPTH ? WIDTH : 1;
  static constexpr int LINE_THREADS =
      ALONG_DEPTH ? THREADS / least(32, TILE_DEPTH / WIDTH)
                  : greatest(THREADS / TILE_DEPTH, least(LINES / WIDTH, WIDTH > 1 ? 8 : 32));
  static constexpr int DEPTH_THREADS = THREADS / LINE_THREADS;
  static constexpr int LINE_STEP = LINE_THREADS * LINE_WIDTH;
  static constexpr int DEPTH_STEP = DEPTH_THREADS * DEPTH_WIDTH;
  static constexpr int MY_LINES = greatest(1, LINES / LINE_STEP);
  static constexpr int MY_DEPTHS = TILE_DEPTH / DEPTH_STEP;
  static constexpr int VECTORS = MY_LINES * MY_DEPTHS;

  const Source& source;
  int first_line, first_depth;
  int lines;  // of this tile that exist
  Array<Place<GUARDS>, MY_LINES> places;

  DEV Loader(const Source& source, Index batch, Index origin) : source(source) {
    const int thread = threadIdx.x;
    first_line = (ALONG_DEPTH ? thread / DEPTH_THREADS : thread % LINE_THREADS) * LINE_WIDTH;
    first_depth = (ALONG_DEPTH ? thread % DEPTH_THREADS : thread / LINE_THREADS) * DEPTH_WIDTH;
    lines = least<Index>(LINES, Index(source.line_count) - origin);
    const Index start = source.batch.locate(batch).offset;
    UNROLL for (int i = 0; i < MY_LINES; ++i) {
      const int line = first_line + i * LINE_STEP;
      places[i] = source.lines.locate(origin + (line < lines ? line : 0));
      places[i].offset += start;
      UNROLL for (int g = 0; g < GUARDS; ++g) places[i].shift[g] += Index(source.guard_starts[g]);
    }
  }

  // Calls visit(number, line, depth) for each of this thread's vectors, by its place in the tile.
  template <class Visit> DEV void each(Visit visit) const {
    if (LINE_STEP > LINES && first_line >= LINES) return;
    UNROLL for (int j = 0; j < MY_DEPTHS; ++j) {
      UNROLL for (int i = 0; i < MY_LINES; ++i) {
        visit(j * MY_LINES + i, first_line + i * LINE_STEP, first_depth + j * DEPTH_STEP);
      }
    }
  }

  // As `each`, with two more arguments: the vector's address, and false if it must be zeros.
  template <class Visit> DEV void fetch(Index begin, Index end, Visit visit) const {
    each([&](int number, int line, int depth) {
      const auto& mine = places[number % MY_LINES];
      const auto deep = source.depth.locate(begin + depth);
      bool exists = begin + depth < end && line < lines;
      UNROLL for (int g = 0; g < GUARDS; ++g) {
        using Unsigned = Either<sizeof(Index) == 8, u64, u32>;
        exists &= Unsigned(mine.shift[g] + deep.shift[g]) < Unsigned(source.guard_sizes[g]);
      }
      visit(number, line, depth, source.base + (mine.offset + deep.offset), exists);
    });
  }
};

using LoaderA = Loader<decltype(Params::a), TILE_ROWS, A_ALONG_DEPTH, A_WIDTH>;
using LoaderB = Loader<decltype(Params::b), TILE_COLUMNS, B_ALONG_DEPTH, B_WIDTH>;

// The total of a very long sum's finished blocks, so that no accumulator takes more than
// BLOCK_STEPS steps. It is seldom touched, and volatile keeps it out of the registers.
template <class T, int ROWS, int COLUMNS> struct BlockedSum {
  volatile T totals[BLOCK_STEPS ? ROWS : 1][BLOCK_STEPS ? COLUMNS : 1];
  int steps = 0;

  DEV BlockedSum() {
    each([&](int i, int j) { totals[i][j] = 0; });
  }

  DEV void after_step(T (&sums)[ROWS][COLUMNS]) {
    if (BLOCK_STEPS == 0 || ++steps < BLOCK_STEPS) return;
    steps = 0;
    each([&](int i, int j) {
      totals[i][j] = totals[i][j] + sums[i][j];
      sums[i][j] = 0;
    });
  }

  DEV void finish(T (&sums)[ROWS][COLUMNS]) {
    each([&](int i, int j) { sums[i][j] += totals[i][j]; });
  }

  template <class Visit> DEV void each(Visit visit) {
    if constexpr (BLOCK_STEPS > 0) {
      UNROLL for (int i = 0; i < ROWS; ++i) {
        UNROLL for (int j = 0; j < COLUMNS; ++j) visit(i, j);
      }
    }
  }
};
