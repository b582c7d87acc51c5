// The epilogue of every tensor-core kernel: a warp's 16 rows of WIDTH results.
//
// Tensor cores leave a thread two neighbouring columns of every eight, in two rows eight apart.
// Whole 16-bit tiles pass through a swizzled buffer in shared memory, so that global memory sees
// 16 bytes a thread. CONTIGUOUS promises 16-byte alignment and a multiple of 8 columns. TRANSPOSED
// promises the same of each eight rows, as in NCHW: then every 8 x 8 square is turned on its way.
// PAIRED and UNALIGNED results take the same way in smaller units, so a warp stores whole runs.
//
// A kernel calls `prefetch_epilogue` before its main loop and `run_epilogue` after, so that the
// epilogue's operands travel meanwhile.

constexpr int STAGING_BYTES = 16 * EPILOGUE_WIDTH * 2;  // of each warp

DEV u32 movmatrix_trans(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// `Rows` maps each of the 16 rows to its number in the epilogue's count, or to -1 past the edge.
template <class Rows, int WIDTH> struct Fragment;

// Cuts a warp's COLUMNS into fragments, as wide as they come.
template <int COLUMNS, int START = 0, int WIDTH = EPILOGUE_WIDTH, class Rows, class Visit>
DEV void each_fragment(const Params& p, Rows rows, Index column, char* staging, Visit visit) {
  if constexpr (START + WIDTH <= COLUMNS) {
    visit(Fragment<Rows, WIDTH>{p, rows, column, START, staging});
    each_fragment<COLUMNS, START + WIDTH, WIDTH>(p, rows, column, staging, visit);
  } else if constexpr (START < COLUMNS) {
    each_fragment<COLUMNS, START, WIDTH / 2>(p, rows, column, staging, visit);
  }
}

template <class Rows, int WIDTH> struct Fragment {
  static constexpr int COUNT = WIDTH / 2;
  static constexpr int VECTORS = WIDTH / 8;         // of 16 bytes, in a row
  static constexpr int ROWS_A_TURN = 32 / VECTORS;  // when each thread moves one vector
  static constexpr int TURNS = 16 / ROWS_A_TURN;
  using Vector = Bits<float, 4>;
  using Vectors = Array<Vector, TURNS>;
  template <class X> using Values = Array<typename X::Value, COUNT>;

  const Params& p;
  Rows rows;
  Index first_column;  // of the warp
  int start;           // of this fragment, from there
  char* staging;

  static DEV int lane() { return threadIdx.x % 32; }

  template <class X> static DEV constexpr bool has_rows() { return X::moves(0, RANK - 1); }

  template <class X> static DEV constexpr bool has_pairs() {
    return X::MODE == CONTIGUOUS || X::MODE == PAIRED;
  }

  template <class X> static DEV constexpr bool has_runs() {
    return has_pairs<X>() || X::MODE == UNALIGNED;
  }

  template <class X> static DEV constexpr bool is_staged() {
    const bool is_aligned = X::MODE == CONTIGUOUS || X::MODE == TRANSPOSED;
    return is_aligned && is_half<typename X::Stored> && has_rows<X>();
  }

  template <class X> static DEV constexpr bool is_bias() {
    return has_runs<X>() && sizeof(typename X::Stored) > 1 && !has_rows<X>();
  }

  DEV char* staged(int row, int vector) const {
    return staging + (row * VECTORS + (vector ^ (row * VECTORS / 8 % VECTORS))) * 16;
  }

  // Checked even where the columns fill whole tiles: that is free, and sizes then share a binary.
  DEV bool has_column(int shift) const { return first_column + start + shift < Index(p.n); }

  template <class X> DEV typename X::Stored* address(const X& x, Index row, int shift) const {
    const Index step = has_runs<X>() ? 1 : x.step(RANK - 1);
    const Index offset = x.offset(unflatten(row, p.m_axes)) + first_column * step;
    return x.base + offset + (start + shift) * step;
  }

  template <class X> static constexpr int UNIT = has_pairs<X>() ? 2 : 1;

  // Calls visit(first value, address) for each UNIT of this thread's that exists. Its address and
  // its check each differ by a constant from the row's first, so that it takes no branch.
  template <bool BY_ROW, class X, class Visit> DEV void each_unit(const X& x, Visit visit) const {
    const Index step = has_runs<X>() ? 1 : x.step(RANK - 1), shift = lane() % 4 * 2;
    UNROLL for (int half = 0; half < 2; ++half) {
      const Index row = BY_ROW ? rows(lane() / 4 + 8 * half) : 0;
      const Index left = row >= 0 ? Index(p.n) - first_column - shift : 0;
      auto* const first = address(x, row, shift - start);
      UNROLL for (int i = 0; i < COUNT / 2; i += UNIT<X>) {
        const int column = start + i / 2 * 8 + i % 2;
        const bool exists = column < left || is_same<typename X::Stored, position>;
        if (exists) visit(i / 2 * 4 + 2 * half + i % 2, first + column * step);
      }
    }
  }

  // The row and column at which this thread's vector starts. Neighbouring lanes fill a sector.
  template <class X> static DEV Array<int, 2> corner(int turn) {
    if (X::MODE == TRANSPOSED) return {lane() % 2 * 8, 16 * turn + lane() / 2};
    return {turn * ROWS_A_TURN + lane() / VECTORS, lane() % VECTORS * 8};
  }

  template <class X> DEV Vector& staged_vector(int turn) const {
    const auto at = corner<X>(turn);
    return *reinterpret_cast<Vector*>(staged(at[0] + at[1] % 8, at[1] / 8));
  }

  // Calls visit(turn, the vector in global memory) for each of this thread's vectors that exists.
  template <class X, class Visit> DEV void each_vector(const X& x, Visit visit) const {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const auto at = corner<X>(turn);
      const Index row = rows(at[0]);
      Vector* vector = reinterpret_cast<Vector*>(address(x, row, at[1]));
      if (row >= 0 && has_column(at[1])) visit(turn, *vector);
    }
  }

  template <class X> DEV Vectors read_vectors(const X& x) const {
    Vectors vectors = {};
    each_vector(x, [&](int turn, const Vector& global) { vectors[turn] = global; });
    return vectors;
  }

  template <class X> DEV Values<X> unstage(const Vector* vectors) const {
    __syncwarp();
    UNROLL for (int turn = 0; turn < TURNS; ++turn) staged_vector<X>(turn) = vectors[turn];
    __syncwarp();
    Values<X> values;
    UNROLL for (int vector = 0; vector < VECTORS; vector += 2) {
      u32 words[4];
      const u32 source = shared_address(staged(lane() % 16, vector + lane() / 16));
      ldmatrix(source, words, X::MODE == TRANSPOSED);
      UNROLL for (int i = 0; i < 8; ++i) {
        values[4 * vector + i] = unpack<typename X::Stored>(words[i / 2], i % 2);
      }
    }
    return values;
  }

  // Starts on an operand for all of the warp's columns. A bias is dealt out to the lanes in
  // pairs. Any other waits in registers if there is room, and else in the L2 cache.
  template <int COLUMNS, bool HAS_ROOM, class X> DEV auto fetch(const X& x) const {
    if constexpr (is_bias<X>()) {
      using Pair = Bits<typename X::Stored, 2>;
      Array<Pair, (COLUMNS + 63) / 64> pairs = {};
      UNROLL for (int first = 0; first < COLUMNS; first += 64) {
        const int shift = first + 2 * lane();
        if (shift >= COLUMNS || !has_column(shift)) continue;
        if constexpr (has_pairs<X>()) {
          pairs[first / 64] = *reinterpret_cast<const Pair*>(address(x, 0, shift));
        } else {
          typename X::Value values[2];
          read_run<2, false>(address(x, 0, shift), 1, 1 + has_column(shift + 1), values);
          pairs[first / 64].set(values);
        }
      }
      return pairs;
    } else if constexpr (is_staged<X>() && HAS_ROOM) {
      Array<Vector, COLUMNS / 16> all;
      each_fragment<COLUMNS>(p, rows, first_column, staging, [&](const auto& fragment) {
        const auto vectors = fragment.read_vectors(x);
        UNROLL for (int i = 0; i < fragment.TURNS; ++i) all[fragment.start / 16 + i] = vectors[i];
      });
      return all;
    } else {
      if constexpr (has_runs<X>() && has_rows<X>()) {
        constexpr int LINE = 128 / sizeof(typename X::Stored);
        const Index row = rows(lane() / 2);
        for (int shift = lane() % 2 * LINE; shift < COLUMNS; shift += 2 * LINE) {
          if (row < 0 || !has_column(shift)) break;
          asm volatile("prefetch.global.L2 [%0];" :: "l"(address(x, row, shift)));
        }
      }
      return Empty{};
    }
  }

  template <class X, class Fetched> DEV Values<X> load(const X& x, const Fetched& fetched) const {
    Values<X> values = {};
    if constexpr (is_bias<X>()) {
      UNROLL for (int vector = 0; vector < VECTORS; ++vector) {
        const int shift = start + 8 * vector;
        auto pair = fetched[shift / 64];
        const int holder = shift % 64 / 2 + lane() % 4;
        UNROLL for (auto& word : pair.words) word = __shfl_sync(~0u, word, holder);
        UNROLL for (int i = 0; i < 4; ++i) values[4 * vector + i] = pair.get(i % 2);
      }
    } else if constexpr (!is_same<Fetched, Empty>) {
      values = unstage<X>(&fetched[start / 16]);
    } else if constexpr (is_staged<X>()) {
      values = unstage<X>(read_vectors(x).items);
    } else if constexpr (X::MODE == BROADCAST) {  // so what is made of a row's value is made once
      UNROLL for (int half = 0; half < 2; ++half) {
        const Index row = has_rows<X>() ? rows(lane() / 4 + 8 * half) : 0;
        const auto value = read_one(address(x, math::max<Index>(row, 0), 0));
        UNROLL for (int i = 0; i < COUNT / 2; ++i) values[i / 2 * 4 + 2 * half + i % 2] = value;
      }
    } else {
      each_unit<has_rows<X>()>(x, [&](int first, const auto* address) {
        read_run<UNIT<X>, has_pairs<X>()>(address, 1, UNIT<X>, &values[first]);
      });
    }
    return values;
  }

  template <class X> DEV void store(const X& x, const Values<X>& values) const {
    if constexpr (X::MODE == LARGEST) {
      keep_largest(x, values);
    } else if constexpr (is_staged<X>() || (has_runs<X>() && is_half<typename X::Stored>)) {
      u32 words[COUNT / 2];
      UNROLL for (int i = 0; i < COUNT / 2; ++i) {
        words[i] = pack_pair<typename X::Stored>(values[2 * i], values[2 * i + 1]);
        if (X::MODE == TRANSPOSED) words[i] = movmatrix_trans(words[i]);
      }
      __syncwarp();
      stage(words);
      __syncwarp();
      if constexpr (is_staged<X>()) {
        Vectors vectors;
        UNROLL for (int turn = 0; turn < TURNS; ++turn) vectors[turn] = staged_vector<X>(turn);
        each_vector(x, [&](int turn, Vector& global) { global = vectors[turn]; });
      } else {
        store_staged<Either<has_pairs<X>(), u32, u16>>(x);
      }
    } else {
      each_unit<true>(x, [&](int first, auto* address) {
        write_run<UNIT<X>, has_pairs<X>()>(address, 1, UNIT<X>, &values[first]);
      });
    }
  }

  // Magnitudes are in the order of their bits, with NaN last, and the order of the atomics does not
  // show. The blocks share out 32 slots, each a cache line.
  template <class X> DEV void keep_largest(const X& x, const Values<X>& values) const {
    u32 largest = 0;
    each_unit<true>(x, [&](int i, auto*) {
      largest = math::max(largest, __float_as_uint(fabsf(values[i])));
    });
    largest = __reduce_max_sync(~0u, largest);
    if (lane() == 0) atomicMax(reinterpret_cast<u32*>(x.base) + blockIdx.x % 32 * 32, largest);
  }

  template <class Unit, class X> DEV void store_staged(const X& x) const {
    constexpr int ELEMENTS = sizeof(Unit) / 2, LANES = math::min(32, WIDTH / ELEMENTS);
    _Pragma("unroll 4") for (int first = 0; first < 16; first += 32 / LANES) {
      const int i = first + lane() / LANES;
      const Index row = rows(i);
      UNROLL for (int left = 0; left < WIDTH; left += LANES * ELEMENTS) {
        const int shift = left + lane() % LANES * ELEMENTS;
        const Unit unit = *reinterpret_cast<const Unit*>(staged(i, shift / 8) + shift % 8 * 2);
        if (row >= 0 && has_column(shift)) *reinterpret_cast<Unit*>(address(x, row, shift)) = unit;
      }
    }
  }

  DEV void stage(const u32* words) const {
#if __CUDA_ARCH__ >= 900
    UNROLL for (int vector = 0; vector < VECTORS; vector += 2) {
      const u32* four = words + 2 * vector;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   :: "r"(shared_address(staged(lane() % 16, vector + lane() / 16))),
                      "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]) : "memory");
    }
#else
    UNROLL for (int i = 0; i < 2 * VECTORS; ++i) {
      reinterpret_cast<u32*>(staged(lane() / 4 + i % 2 * 8, i / 2))[lane() % 4] = words[i];
    }
#endif
  }
};

// `HAS_ROOM` says that whole tiles of operands fit in registers beside the accumulators.
template <int COLUMNS, bool HAS_ROOM, class Rows>
DEV auto prefetch_epilogue(const Params& p, Rows rows, Index column) {
  const Fragment<Rows, EPILOGUE_WIDTH> first{p, rows, column, 0, nullptr};
  return fetch_inputs(p, [&](const auto& x) { return first.template fetch<COLUMNS, HAS_ROOM>(x); });
}

struct Nothing {
  template <class T> DEV void operator()(const T&) const {}
};

// Runs the epilogue on a warp's 16 rows of COLUMNS accumulators, then `after` on each fragment.
template <int COLUMNS, class Rows, class Accum, class Fetched, class After = Nothing>
DEV void run_epilogue(const Params& p, Rows rows, Index column, const Accum* accum,
                      const Fetched& fetched, char* staging, After&& after = {}) {
  each_fragment<COLUMNS>(p, rows, column, staging, [&](const auto& fragment) {
    evaluate(p, fragment, accum + fragment.start / 2, fetched);
    after(fragment);
  });
}

// Sixteen consecutive rows of a matrix, of which those from `begin` to `end` are wanted.
struct MatrixRows {
  Index rows_before, first, end, begin = 0;

  DEV bool is_empty() const { return first >= end || first + 16 <= begin; }

  DEV Index operator()(int i) const {
    const Index row = first + i;
    return row >= begin && row < end ? rows_before + row : -1;
  }
};
