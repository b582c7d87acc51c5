// 16-bit rows that travel to shared memory in the background, and on to the tensor cores' layout.

struct RowSource {
  const void* first;
  bool exists;
};

// An odd number of vectors in each row spreads the banks.
template <int ROWS, int CHANNELS> struct Matrix {
  static constexpr int PITCH = 2 * CHANNELS + 16, BYTES = ROWS * PITCH;

  char* start;

  // By so many THREADS. `source` gives a RowSource for each row. What is missing becomes zeros.
  template <int THREADS, bool WHOLE_VECTORS, class Source>
  DEV void fetch(int channels, Source source) const {
    constexpr u32 VECTORS = CHANNELS / 8, ROWS_A_TURN = THREADS / VECTORS;
    const u32 thread = threadIdx.x % THREADS;
    const int vector = thread % VECTORS, bytes = clamped(2 * channels - 16 * vector, 0, 16);
    if (THREADS % VECTORS && thread >= ROWS_A_TURN * VECTORS) return;
    UNROLL for (int top = 0; top < ROWS; top += ROWS_A_TURN) {
      const int row = top + thread / VECTORS;
      if (top + ROWS_A_TURN > ROWS && row >= ROWS) break;
      const auto [first, exists] = source(row);
      char* const target = start + row * PITCH + 16 * vector;
      const u16* const from = static_cast<const u16*>(first) + 8 * vector;
      cp_async<16>(target, from, exists & (bytes > 0), WHOLE_VECTORS ? 16 : bytes);
    }
  }

  // Sixteen rows of the k-th 16 channels, as four squares: the first two lie one above the other,
  // or with ACROSS side by side.
  template <bool ACROSS> DEV Array<u32, 4> squares(int top, int k, bool turns = false) const {
    Array<u32, 4> words;
    const int lane = threadIdx.x % 32, row = top + lane % 8 + lane / (ACROSS ? 16 : 8) % 2 * 8;
    const int byte = 32 * k + lane / (ACROSS ? 8 : 16) % 2 * 16;
    ldmatrix(shared_address(start) + row * PITCH + byte, words.items, turns);
    return words;
  }

  // As `b`, or as its transpose. An MMA's two words must be neighbours, or they would be moved.
  template <bool TRANSPOSED> DEV Array<u32, 4> as_b(int top, int k) const {
    const auto words = squares<TRANSPOSED>(top, k, !TRANSPOSED);
    return {words[0], words[2], words[1], words[3]};
  }
};
