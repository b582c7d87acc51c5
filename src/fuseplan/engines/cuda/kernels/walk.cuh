// How a flat index moves through a contraction's operand. GUARDS coordinates say whether an
// element lies in the padding.

template <int GUARDS> struct Place {
  Index offset;
  Array<Index, GUARDS> shift;
};

template <int AXES, int GUARDS> struct Walk {
  Divisor sizes[AXES];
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

// An element lies at the sum of three walks: by batch, by line (a row or a column), by depth.
template <class T, int BATCH_AXES, int LINE_AXES, int DEPTH_AXES, int GUARDS_> struct Gathered {
  using Stored = T;
  static constexpr int GUARDS = GUARDS_;

  const T* base;
  i64 line_count;
  Walk<BATCH_AXES, 0> batch;
  Walk<LINE_AXES, GUARDS> lines;
  Walk<DEPTH_AXES, GUARDS> depth;
  i64 guard_starts[1 + GUARDS], guard_sizes[1 + GUARDS];  // with a spare, as arrays are never empty
};
