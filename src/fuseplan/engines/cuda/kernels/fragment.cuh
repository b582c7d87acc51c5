// The epilogue of every tensor-core kernel: a warp's 16 rows of WIDTH results.
//
// Tensor cores leave a thread two neighbouring columns of every eight, in two rows eight apart.
// Whole 16-bit tiles pass through a swizzled buffer in shared memory, so that global memory sees
// 16 bytes a thread. CONTIGUOUS promises 16-byte alignment and a multiple of 8 columns.

constexpr int STAGING_BYTES = 16 * EPILOGUE_WIDTH * 2;  // of each warp

// Four 8 x 8 matrices of 16-bit elements. Each lane gives the address of one row.
DEV void load_matrices(u32 address, u32* words, bool transposed = false) {
  if (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
  }
}

// `Rows` maps each of the 16 rows to its number in the epilogue's count, or to -1 past the edge.
template <class Rows> struct Fragment {
  static constexpr int WIDTH = EPILOGUE_WIDTH, COUNT = WIDTH / 2;
  static constexpr int PIECES = WIDTH / 8;         // of 16 bytes, in a row
  static constexpr int ROWS_A_TURN = 32 / PIECES;  // when each thread moves one piece
  using Piece = Bits<float, 4>;

  const Params& p;
  Rows rows;
  Index column;
  char* staging;

  static DEV int lane() { return threadIdx.x % 32; }

  template <class X> static DEV constexpr bool is_staged() {
    return X::MODE == CONTIGUOUS && is_half<typename X::Stored> && X::moves(0, RANK - 1);
  }

  DEV char* staged(int row, int piece) const {
    return staging + (row * PIECES + (piece ^ (row * PIECES / 8 % PIECES))) * 16;
  }

  DEV bool has_column(int shift) const { return WHOLE_TILES || column + shift < Index(p.columns); }

  template <class X> DEV typename X::Stored* address(const X& x, Index row, int shift) const {
    const Index step = X::MODE == CONTIGUOUS ? 1 : x.step(RANK - 1);
    return x.base + (x.offset(unflatten(row, p.rows)) + column * step) + shift * step;
  }

  // Calls visit(first value, address, how many of the two exist) for each of this thread's pairs.
  template <bool BY_ROW, class X, class Visit> DEV void each_pair(const X& x, Visit visit) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Index row = BY_ROW ? rows(lane() / 4 + 8 * half) : 0;
      UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        const int shift = 8 * piece + lane() % 4 * 2;
        const int count = X::MODE == CONTIGUOUS ? 2 * has_column(shift) : has_column(shift) + has_column(shift + 1);
        visit(4 * piece + 2 * half, address(x, row, shift), row >= 0 ? count : 0);
      }
    }
  }

  // Calls visit(turn, staged address, global address, whether it exists) for this thread's pieces.
  template <class X, class Visit> DEV void each_piece(const X& x, Visit visit) const {
    const int piece = lane() % PIECES;
    UNROLL for (int turn = 0; turn < 16 / ROWS_A_TURN; ++turn) {
      const int line = turn * ROWS_A_TURN + lane() / PIECES;
      const Index row = rows(line);
      visit(turn, reinterpret_cast<Piece*>(staged(line, piece)),
            reinterpret_cast<Piece*>(address(x, row, 8 * piece)), row >= 0 && has_column(8 * piece));
    }
  }

  template <class X> DEV Array<typename X::Value, COUNT> load(const X& x) const {
    Array<typename X::Value, COUNT> values;
    if constexpr (is_staged<X>()) {
      Piece pieces[16 / ROWS_A_TURN] = {};
      each_piece(x, [&](int turn, Piece*, Piece* global, bool exists) {
        if (exists) pieces[turn] = *global;
      });
      __syncwarp();
      each_piece(x, [&](int turn, Piece* shared, Piece*, bool) { *shared = pieces[turn]; });
      __syncwarp();
      UNROLL for (int piece = 0; piece < PIECES; piece += 2) {
        u32 words[4];
        load_matrices(shared_address(staged(lane() % 16, piece + lane() / 16)), words);
        UNROLL for (int i = 0; i < 8; ++i) values[4 * piece + i] = unpack<typename X::Stored>(words[i / 2], i % 2);
      }
    } else {
      each_pair<X::moves(0, RANK - 1)>(x, [&](int first, const auto* address, int count) {
        read_run<2, X::MODE == CONTIGUOUS>(address, x.step(RANK - 1), count, &values[first]);
      });
    }
    return values;
  }

  template <class X> DEV void store(const X& x, const Array<typename X::Value, COUNT>& values) const {
    if constexpr (is_staged<X>()) {
      u32 words[COUNT / 2];
      UNROLL for (int i = 0; i < COUNT / 2; ++i) words[i] = pack_pair<typename X::Stored>(values[2 * i], values[2 * i + 1]);
      __syncwarp();
      stage(words);
      __syncwarp();
      Piece pieces[16 / ROWS_A_TURN];
      each_piece(x, [&](int turn, Piece* shared, Piece*, bool) { pieces[turn] = *shared; });
      each_piece(x, [&](int turn, Piece*, Piece* global, bool exists) {
        if (exists) *global = pieces[turn];
      });
    } else {
      each_pair<true>(x, [&](int first, auto* address, int count) {
        write_run<2, X::MODE == CONTIGUOUS>(address, x.step(RANK - 1), count, &values[first]);
      });
    }
  }

  DEV void stage(const u32* words) const {
#if __CUDA_ARCH__ >= 900
    UNROLL for (int piece = 0; piece < PIECES; piece += 2) {
      const u32* four = words + 2 * piece;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   :: "r"(shared_address(staged(lane() % 16, piece + lane() / 16))),
                      "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]) : "memory");
    }
#else
    UNROLL for (int i = 0; i < 2 * PIECES; ++i) {
      reinterpret_cast<u32*>(staged(lane() / 4 + i % 2 * 8, i / 2))[lane() % 4] = words[i];
    }
#endif
  }

  // Starts an input's trip into the cache, for `columns` columns, while the tensor cores work.
  template <class X> DEV void prefetch(const X& x, int columns) const {
    if constexpr (X::MODE == CONTIGUOUS) {
      constexpr bool HAS_ROWS = X::moves(0, RANK - 1);
      constexpr int LINE = 128 / sizeof(typename X::Stored), SHARERS = HAS_ROWS ? 2 : 32;
      const Index row = HAS_ROWS ? rows(lane() / SHARERS) : 0;
      for (int shift = lane() % SHARERS * LINE; shift < columns; shift += SHARERS * LINE) {
        if (row < 0 || !has_column(shift)) break;
        if constexpr (HAS_ROWS) asm volatile("prefetch.global.L2 [%0];" :: "l"(address(x, row, shift)));
        else asm volatile("prefetch.global.L1 [%0];" :: "l"(address(x, row, shift)));
      }
    }
  }
};

template <int COLUMNS, class Rows> DEV void prefetch_epilogue(const Params& p, Rows rows, Index column) {
  const Fragment<Rows> fragment{p, rows, column, nullptr};
  each_input(p, [&](const auto& x) { fragment.prefetch(x, COLUMNS); });
}

// Runs the epilogue on a warp's 16 rows of COLUMNS sums.
template <int COLUMNS, class Rows, class Sum>
DEV void finish_rows(const Params& p, Rows rows, Index column, const Sum* sums, char* staging) {
  UNROLL for (int shift = 0; shift < COLUMNS; shift += EPILOGUE_WIDTH) {
    evaluate(p, Fragment<Rows>{p, rows, column + shift, staging}, sums + shift / 2);
  }
}

// Sixteen consecutive rows of a matrix.
struct MatrixRows {
  Index rows_before, first, count;

  DEV Index operator()(int line) const { return first + line < count ? rows_before + first + line : -1; }
};
