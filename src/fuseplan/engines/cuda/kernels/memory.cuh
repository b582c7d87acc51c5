// Index arithmetic, and reading and writing an operand a few elements at a time.
// Generated before this file: Index (int where every offset fits), and RANK.

// Division by a multiplication and a shift.
struct FastDivmod {
  i64 divisor, multiplier, shift;

  DEV Index divide(Index n) const {
    if constexpr (sizeof(Index) == 8) return u64(n) / u64(divisor);
    else return __umulhi(u32(n) << 1, u32(multiplier)) >> u32(shift);
  }

  // Returns the remainder, and leaves the quotient in `n`: a flat index loses its fastest axis.
  DEV Index divmod(Index& n) const {
    const Index quotient = divide(n);
    const Index remainder = n - quotient * Index(divisor);
    n = quotient;
    return remainder;
  }
};

template <int AXES> DEV Array<Index, AXES> unflatten(Index flat, const FastDivmod (&sizes)[AXES]) {
  Array<Index, AXES> at;
  UNROLL for (int axis = AXES - 1; axis > 0; --axis) at[axis] = sizes[axis].divmod(flat);
  at[0] = flat;
  return at;
}

// How an operand moves along the vector axis. CONTIGUOUS and TRANSPOSED promise alignment too.
// PAIRED and UNALIGNED have no gaps either, but only the former has aligned pairs.
// Of all that is stored to a LARGEST output, only that is kept. The kernel fetches a STAGED input.
enum Mode { BROADCAST, CONTIGUOUS, STRIDED, TRANSPOSED, PAIRED, UNALIGNED, LARGEST, STAGED };

// MOVES has a bit for each axis whose stride is not 0, so that a bias costs no arithmetic.
template <class T, Mode MODE_, u64 MOVES, int SIDES> struct Operand {
  using Stored = T;
  using Value = Wide<T>;
  static constexpr Mode MODE = MODE_;
  static DEV constexpr bool moves(int first, int count = 1) {
    return MOVES >> first & ((1ull << count) - 1);
  }

  T* base;
  i64 strides[SIDES];

  DEV Index step(int axis) const { return moves(axis) ? Index(strides[axis]) : 0; }

  // The offset of these coordinates, which start at axis `first`.
  template <int AXES> DEV Index offset(const Array<Index, AXES>& at, int first = 0) const {
    Index total = 0;
    UNROLL for (int axis = 0; axis < AXES; ++axis) total += at[axis] * step(first + axis);
    return total;
  }
};

// The bits of N elements, which move in as few instructions as their alignment allows.
template <class T, int N> struct alignas(math::min<int>(16, sizeof(T) * N)) Bits {
  Either<sizeof(T) == 8, T, u32> words[N * sizeof(T) / math::max<int>(4, sizeof(T))];

  DEV Wide<T> get(int i) const {
    if constexpr (is_half<T>) return unpack<T>(words[i / 2], i % 2);
    else if constexpr (is_same<T, float>) return __uint_as_float(words[i]);
    else if constexpr (is_same<T, flag>) return u8(words[i / 4] >> i % 4 * 8) != 0;
    else if constexpr (is_fp8<T>) return decode_fp8<T>(u8(words[i / 4] >> i % 4 * 8));
    else if constexpr (sizeof(T) == 1) return T(words[i / 4] >> i % 4 * 8);
    else if constexpr (sizeof(T) == 2) return T(words[i / 2] >> i % 2 * 16);
    else return words[i];
  }

  DEV void set(const Wide<T>* values) {
    UNROLL for (int i = 0; i < N; ++i) {
      if constexpr (is_half<T>) {
        if (i % 2) words[i / 2] = pack_pair<T>(values[i - 1], values[i]);
      } else if constexpr (is_fp8<T>) {
        words[i / 4] = (i % 4 ? words[i / 4] : 0) | u32(encode_fp8<T>(values[i])) << i % 4 * 8;
      } else if constexpr (sizeof(T) == 1) {
        words[i / 4] = (i % 4 ? words[i / 4] : 0) | u32(u8(values[i])) << i % 4 * 8;
      } else if constexpr (sizeof(T) == 2) {
        words[i / 2] = (i % 2 ? words[i / 2] : 0) | u32(u16(values[i])) << i % 2 * 16;
      } else if constexpr (is_same<T, float>) {
        words[i] = __float_as_uint(values[i]);
      } else {
        words[i] = values[i];
      }
    }
  }
};

template <class T> DEV Wide<T> read_one(const T* address) {
  if constexpr (is_same<T, position>) return Index(i64(address));
  else return widen(*address);
}

// The i-th element of the vector that holds an index. See gathers.py.
template <int N, class T> DEV Wide<T> read_from(const T* table, i64 index, int i) {
  const auto bits = *reinterpret_cast<const Bits<T, N>*>(table + (index & -N));
  return bits.get(i);
}

// Reads `count` of N elements, `step` apart; the others become 0. IS_VECTOR promises a step of 1.
template <int N, bool IS_VECTOR, class T>
DEV void read_run(const T* first, Index step, int count, Wide<T>* values) {
  if constexpr (IS_VECTOR && N * sizeof(T) >= 4) {
    if (count >= N) {
      const auto bits = *reinterpret_cast<const Bits<T, N>*>(first);
      UNROLL for (int i = 0; i < N; ++i) values[i] = bits.get(i);
      return;
    }
  }
  UNROLL for (int i = 0; i < N; ++i) {
    values[i] = i < count ? read_one(first + (IS_VECTOR ? i : i * step)) : Wide<T>(0);
  }
}

template <int N, bool IS_VECTOR, class T>
DEV void write_run(T* first, Index step, int count, const Wide<T>* values) {
  if constexpr (IS_VECTOR && N * sizeof(T) >= 4) {
    if (count >= N) {
      Bits<T, N> bits;
      bits.set(values);
      *reinterpret_cast<Bits<T, N>*>(first) = bits;
      return;
    }
  }
  UNROLL for (int i = 0; i < N; ++i) {
    if (i < count) first[IS_VECTOR ? i : i * step] = narrow<T>(values[i]);
  }
}

// The same for an operand, along one of its axes. `count` is at least 1.
template <int N, class X>
DEV Array<typename X::Value, N> read(const X& x, Index offset, int axis, int count = N) {
  Array<typename X::Value, N> values;
  if constexpr (X::MODE == BROADCAST) {
    const auto value = read_one(x.base + offset);
    UNROLL for (int i = 0; i < N; ++i) values[i] = value;
  } else {
    const Index step = X::MODE == UNALIGNED ? 1 : x.step(axis);
    read_run<N, X::MODE == CONTIGUOUS>(x.base + offset, step, count, values.items);
  }
  return values;
}

template <int N, class X>
DEV void write(const X& x, Index offset, int axis, const typename X::Value* values, int count = N) {
  const Index step = X::MODE == UNALIGNED ? 1 : x.step(axis);
  write_run<N, X::MODE == CONTIGUOUS>(x.base + offset, step, count, values);
}

DEV u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Four 8 x 8 matrices of 16-bit elements. Each lane gives the address of one row.
DEV void ldmatrix(u32 address, u32* words, bool transposed = false) {
  if (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address) : "memory");
  }
}

DEV void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Programmatic dependent launch: from Hopper on, a kernel starts while the one before it runs.
// Every thread calls this before it touches global memory. It also lets the next kernel get ready.
// In an independent step only the last block waits, since a later step waits for this one alone.
// A wait at the end would join all paths there, which costs registers and uniform instructions.
DEV void grid_dependency_sync(u32 independent_blocks) {
  if (blockIdx.x >= independent_blocks) grid_dependency_wait();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
