// Batch statistics in the epilogue, for a block that keeps to the same columns.
//
// The last output has just passed through the warp's staging buffer, where each lane reads two
// whole columns of it. Deviations are taken from the mean so far, so that nothing cancels.
// `Summarized` is that output's type, or Empty if no statistics are wanted.

template <int COLUMNS, class Stored = Summarized> struct Summary {
  static constexpr int WIDTH = EPILOGUE_WIDTH, CHUNKS = COLUMNS / WIDTH;

  float count = 0, sums[CHUNKS][2] = {}, squares[CHUNKS][2] = {};

  static DEV int pair() { return threadIdx.x % (WIDTH / 2); }

  template <class Rows> DEV void operator()(const Fragment<Rows, WIDTH>& fragment) {
    const u32 present = __ballot_sync(~0u, fragment.rows(threadIdx.x % 16) >= 0) & 0xFFFF;
    if (!present) return;
    const auto word = [&](int row) {
      return reinterpret_cast<const u32*>(fragment.staged(row, pair() / 4))[pair() % 4];
    };

    const int chunk = fragment.start / WIDTH;
    const u32 first = word(__ffs(present) - 1);
    float mean[2], added[2] = {}, spread[2] = {};
    UNROLL for (int i = 0; i < 2; ++i) {
      mean[i] = count > 0 ? sums[chunk][i] * approximate_reciprocal(count)
                          : unpack<Stored>(first, i);
    }
    UNROLL for (int row = 0; row < 16; ++row) {
      const u32 both = word(row);
      UNROLL for (int i = 0; i < 2; ++i) {
        const float x = unpack<Stored>(both, i), deviation = x - mean[i];
        if (present >> row & 1) added[i] += x, spread[i] = fma(deviation, deviation, spread[i]);
      }
    }

    const float rows = __popc(present);
    UNROLL for (int i = 0; i < 2; ++i) {
      const float drift = fma(-rows, mean[i], added[i]);  // the sum of the deviations
      const float gain = fma(-drift, drift * approximate_reciprocal(count + rows), spread[i]);
      squares[chunk][i] += maximum(gain, 0.0f);
      sums[chunk][i] += added[i];
    }
    if (chunk == CHUNKS - 1) count += rows;
  }

  // Merges the summaries of the block's first WARPS warps, all of which must call this.
  template <int WARPS, class P>
  DEV void write(const P& p, Index split, Index first_column, char* staging) const {
    const auto meet = [] { asm volatile("bar.sync 3, %0;" :: "n"(32 * WARPS) : "memory"); };
    const auto parts_of = [&](int warp) {
      return reinterpret_cast<Parts*>(staging + (warp - int(threadIdx.x / 32)) * STAGING_BYTES);
    };

    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      meet();
      UNROLL for (int i = 0; i < 2; ++i) {
        const Parts mine{count, sums[chunk][i], squares[chunk][i]};
        if (threadIdx.x % 32 < WIDTH / 2) parts_of(threadIdx.x / 32)[2 * pair() + i] = mine;
      }
      meet();

      const Index column = first_column + chunk * WIDTH + threadIdx.x, columns = p.n;
      if (threadIdx.x >= WIDTH || column >= columns) continue;
      Parts all = {};
      UNROLL for (int warp = 0; warp < WARPS; ++warp) {
        all.count += parts_of(warp)[threadIdx.x].count;
        all.sum += parts_of(warp)[threadIdx.x].sum;
      }
      UNROLL for (int warp = 0; warp < WARPS; ++warp) {
        const Parts its = parts_of(warp)[threadIdx.x];
        const float gap = its.sum / its.count - all.sum / all.count;
        if (its.count > 0) all.squares += fma(its.count * gap, gap, its.squares);
      }
      float* const target = p.summaries + 3 * split * columns + column;
      target[0] = all.count;
      target[columns] = all.sum;
      target[2 * columns] = all.squares;
    }
  }

  struct Parts { float count, sum, squares; };
};

template <int COLUMNS> struct Summary<COLUMNS, Empty> : Nothing {
  template <int WARPS> DEV void write(const Params&, Index, Index, char*) const {}
};
