// The operands of a convolution that works from patches in shared memory.

// Channels last, with the groups side by side. It moves in aligned vectors of WIDTH channels.
template <class T, int WIDTH_> struct Image {
  using Stored = T;
  static constexpr int WIDTH = WIDTH_;

  const T* base;
  i64 strides[3];  // of images, rows and pixels
  i64 sizes[3];    // rows, pixels and channels
};

template <class T> struct Filter {
  const T* base;
  i64 strides[5];  // of groups, filters, rows, taps and channels

  DEV const T* at(Index group, Index filter, int row, int tap, Index channel) const {
    const Index first = group * Index(strides[0]) + filter * Index(strides[1]);
    const Index place = row * Index(strides[2]) + tap * Index(strides[3]);
    return base + (first + place + channel * Index(strides[4]));
  }
};

// HEIGHT x LENGTH pixels of DEPTH channels, with zeros for what lies outside the image.
template <class X, int HEIGHT, int LENGTH, int DEPTH> struct Patch {
  using Stored = typename X::Stored;
  // Odd steps spread the banks: of pixels for ldmatrix, and else of rows.
  static constexpr int PIXEL = DEPTH * sizeof(Stored) | (TENSOR_CORES ? 16 : 0);
  static constexpr int ROW = (TENSOR_CORES ? LENGTH : LENGTH | 1) * PIXEL;
  static constexpr int BYTES = HEIGHT * ROW;

  char* start;

  static DEV constexpr int offset(int y, int x, int channel) {
    return y * ROW + x * PIXEL + channel * sizeof(Stored);
  }

  DEV Stored* at(int y, int x, int channel) const {
    return reinterpret_cast<Stored*>(start + offset(y, x, channel));
  }

  template <int N> DEV Array<float, N> read(int y, int x, int channel) const {
    Array<float, N> values;
    read_run<N, true>(at(y, x, channel), 1, N, values.items);
    return values;
  }

  // A thread keeps to its channels, and goes through the pixels.
  DEV void fetch(const X& image, Index number, Index top, Index left, Index first_channel) const {
    constexpr u32 VECTORS = DEPTH / X::WIDTH, PIXELS_A_TURN = THREADS / VECTORS;
    static_assert(PIXELS_A_TURN > 0);
    if (threadIdx.x >= PIXELS_A_TURN * VECTORS) return;
    const int channel = threadIdx.x % VECTORS * X::WIDTH;
    const bool has_channel = first_channel + channel < Index(image.sizes[2]);
    const Stored* first = image.base + (number * Index(image.strides[0]) + first_channel + channel);
    _Pragma("unroll 4")
    for (u32 pixel = threadIdx.x / VECTORS; pixel < HEIGHT * LENGTH; pixel += PIXELS_A_TURN) {
      const int y = pixel / LENGTH, x = pixel % LENGTH;
      const Index row = top + y, column = left + x;
      const bool has_row = (row >= 0) & (row < Index(image.sizes[0]));
      const bool exists = has_channel & has_row & (column >= 0) & (column < Index(image.sizes[1]));
      const Index place = row * Index(image.strides[1]) + column * Index(image.strides[2]);
      const Stored* source = exists ? first + place : image.base;
      cp_async<X::WIDTH * sizeof(Stored)>(at(y, x, channel), source, exists);
    }
  }
};
