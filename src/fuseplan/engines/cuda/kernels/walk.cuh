// How a flat index moves through a contraction's operand. GUARDS coordinates say whether an
// element lies in the padding.

template <int GUARDS> struct Place {
  Index offset;
  Array<Index, GUARDS> shift;
};

template <int AXES, int GUARDS> struct Walk {
  FastDivmod sizes[AXES];
  i64 steps[1 + GUARDS][AXES];  // of the offset, then of each guarded coordinate

  DEV Place<GUARDS> locate(Index flat) const {
    const auto at = unflatten(flat, sizes);
    Place<GUARDS> place = {};
    UNROLL for (int axis = 0; axis < AXES; ++axis) {
      place.offset += at[axis] * Index(steps[0][axis]);
      UNROLL for (int g = 0; g < GUARDS; ++g) {
        place.shift[g] += at[axis] * Index(steps[1 + g][axis]);
      }
    }
    return place;
  }
};

// An element lies at the sum of three walks: along the batch, along M or N, and along K.
template <class T, int BATCH_AXES, int MN_AXES, int K_AXES, int GUARDS_> struct GemmOperand {
  using Stored = T;
  static constexpr int GUARDS = GUARDS_;

  const T* base;
  i64 mn_size;
  Walk<BATCH_AXES, 0> batch;
  Walk<MN_AXES, GUARDS> mn;
  Walk<K_AXES, GUARDS> k;
  i64 guard_starts[1 + GUARDS], guard_sizes[1 + GUARDS];  // with a spare, as arrays are never empty
};
