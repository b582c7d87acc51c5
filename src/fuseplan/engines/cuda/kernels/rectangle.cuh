// A site of ROWS x WIDTH elements of the last two axes, which one thread holds.
// A TRANSPOSED operand is read down the columns, so a transpose happens in registers.

template <int ROWS, int WIDTH> struct Rectangle {
  static constexpr int COUNT = ROWS * WIDTH;
  static constexpr int DOWN = RANK > 1 ? RANK - 2 : 0, ACROSS = RANK - 1;

  Array<Index, RANK> at;
  int rows, columns;  // how many exist

  template <class X> DEV Array<typename X::Value, COUNT> load(const X& x) const {
    Array<typename X::Value, COUNT> values = {};
    const Index offset = x.offset(at);
    if constexpr (X::MODE == TRANSPOSED) {
      UNROLL for (int j = 0; j < WIDTH; ++j) {
        typename X::Value column[ROWS];
        const int count = j < columns ? rows : 0;
        read_run<ROWS, true>(x.base + offset + j * x.step(ACROSS), 1, count, column);
        UNROLL for (int i = 0; i < ROWS; ++i) values[i * WIDTH + j] = column[i];
      }
    } else {
      UNROLL for (int i = 0; i < ROWS; ++i) {
        // A row past the end repeats the first, so that no load waits behind a branch.
        const Index start = offset + (i < rows ? i : 0) * x.step(DOWN);
        const auto row = read<WIDTH>(x, start, ACROSS, columns);
        UNROLL for (int j = 0; j < WIDTH; ++j) values[i * WIDTH + j] = row[j];
      }
    }
    return values;
  }

  template <class X>
  DEV void store(const X& x, const Array<typename X::Value, COUNT>& values) const {
    UNROLL for (int i = 0; i < ROWS; ++i) {
      const Index start = x.offset(at) + i * x.step(DOWN);
      if (i < rows) write<WIDTH>(x, start, ACROSS, &values[i * WIDTH], columns);
    }
  }

  // Stores the values that are kept, each moved by its index.
  template <bool KEEPS_MAX, class X>
  DEV void scatter(const X& x, const Array<typename X::Value, COUNT>& values,
                   const Array<i64, COUNT>& indices, const Array<bool, COUNT>& is_kept) const {
    UNROLL for (int element = 0; element < COUNT; ++element) {
      const int i = element / WIDTH, j = element % WIDTH;
      if (i >= rows || j >= columns || !is_kept[element]) continue;
      const Index offset = x.offset(at) + i * x.step(DOWN) + j * x.step(ACROSS);
      const auto to = x.base + offset + indices[element];
      if constexpr (KEEPS_MAX) atomicMax(to, values[element]);
      else *to = narrow<typename X::Stored>(values[element]);
    }
  }
};
