// Attention on mma.sync, from Ampere on, after FlashAttention-2 (Dao, 2023). A block takes a
// tile, and each warp WARP_TILES x 16 of its rows. While it works on a step, the next ones travel.

constexpr int WARP_ROWS = 16 * WARP_TILES;

template <class X> DEV const Stored* row_of(const X& x, int batch, int head, int position) {
  return x.base + x.offset(Array<Index, 3>{batch, head, position});
}

struct Stage {
  using First = Matrix<STEP, SIZE>;
  using Second = Matrix<STEP, VALUE_SIZE>;
  static constexpr int BYTES = First::BYTES + Second::BYTES + BY_KEYS * STEP * sizeof(Statistic);

  First first;
  Second second;
  Statistic* statistics;

  DEV Stage(char* start)
      : first{start},
        second{start + First::BYTES},
        statistics(reinterpret_cast<Statistic*>(start + First::BYTES + Second::BYTES)) {}

  DEV void fetch(const Params& p, const WorkTile& tile, const Steps& step) const {
    const int head = step.streamed_head(p, tile), top = step.first(tile);
    const auto rows_of = [&](const auto& x) {
      return [&, start = row_of(x, tile.sequence, head, top)](int row) {
        const auto at = located<PAGED>(p, tile, top + row);
        const Stored* first = PAGED ? row_of(x, at[0], head, at[1]) : start + i64(row) * x.step(2);
        return RowSource{first, row < tile.streamed.end - top};
      };
    };
    first.fetch<THREADS, WHOLE_VECTORS>(p.size, rows_of(p.first));
    second.fetch<THREADS, WHOLE_VECTORS>(p.value_size, rows_of(p.second));
    if (BY_KEYS && threadIdx.x < STEP) {
      statistics[threadIdx.x] = Statistic::of(p, tile, {head, top + int(threadIdx.x)});
    }
  }
};

// Own times streamed, transposed.
template <int CHANNELS>
DEV void products(Scores (&s)[WARP_TILES], Matrix<OWN, CHANNELS> own, int top,
                  Matrix<STEP, CHANNELS> streamed) {
  UNROLL for (int k = 0; k < CHANNELS / 16; ++k) {
    Array<u32, 4> a[WARP_TILES];
    UNROLL for (int t = 0; t < WARP_TILES; ++t) a[t] = own.template squares<false>(top + 16 * t, k);
    UNROLL for (int column = 0; column < STEP; column += 16) {
      const auto b = streamed.template as_b<true>(column, k);
      UNROLL for (int t = 0; t < WARP_TILES; ++t) {
        UNROLL for (int half = 0; half < 2; ++half) {
          mma_sync<Stored>(&s[t][column / 2 + 4 * half], a[t], b, half);
        }
      }
    }
  }
}

template <class Operand>
DEV void add(Accum (&accum)[WARP_TILES], int which, const Scores (&s)[WARP_TILES],
             Operand streamed) {
  Packed weights[WARP_TILES];
  UNROLL for (int t = 0; t < WARP_TILES; ++t) pack(s[t], weights[t]);
  UNROLL for (int k = 0; k < STEP / 16; ++k) {
    UNROLL for (int column = 0; column < COLUMNS; column += 16) {
      const auto b = streamed.template as_b<false>(16 * k, column / 16);
      UNROLL for (int t = 0; t < WARP_TILES; ++t) {
        UNROLL for (int half = 0; half < 2; ++half) {
          mma_sync<Stored>(&accum[t][which][column / 2 + 4 * half], weights[t][k], b, half);
        }
      }
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  extern __shared__ __align__(128) char shared[];
  const Matrix<OWN, SIZE> own_first{shared + STAGES * Stage::BYTES};
  const Matrix<OWN, VALUE_SIZE> own_second{own_first.start + own_first.BYTES};
  grid_dependency_sync(independent_blocks);
  const WorkTile tile = WorkTile::numbered(p, blockIdx.x);
  if (tile.row(p, 0).position >= tile.last) return;

  const auto own_rows_of = [&](const auto& x) {
    return [&](int i) {
      const Row row = tile.row(p, i);
      const Stored* first = row_of(x, tile.sequence, row.head, row.position);
      return RowSource{first, tile.own.has(row.position)};
    };
  };
  Steps step(p, tile), ahead = step;
  if (step.exists()) {
    own_first.fetch<THREADS, WHOLE_VECTORS>(p.size, own_rows_of(p.own_first));
    if (ADDS_DS) own_second.fetch<THREADS, WHOLE_VECTORS>(p.value_size, own_rows_of(p.own_second));
  }
  const auto fetch = [&](int stage) {
    if (ahead.exists()) {
      Stage(shared + stage * Stage::BYTES).fetch(p, tile, ahead);
      ahead.advance(p, tile);
    }
    cp_async_commit();
  };
  ROLLED for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage);

  const int warp = threadIdx.x / 32, top = warp * WARP_ROWS;
  const bool has_rows = tile.row(p, top).position < tile.last;
  const float scale = scale_of(p);
  WarpRows rows[WARP_TILES];
  UNROLL for (int t = 0; t < WARP_TILES; ++t) rows[t].start(p, tile, top + 16 * t);
  Accum accum[WARP_TILES] = {};
  ROLLED for (int at = 0; step.exists(); step.advance(p, tile), at = at + 1 < STAGES ? at + 1 : 0) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    fetch(at ? at - 1 : STAGES - 1);
    if (!has_rows) continue;
    const Stage stage(shared + at * Stage::BYTES);
    UNROLL for (int t = 0; t < WARP_TILES; ++t) rows[t].fetch(p, tile, step);
    Scores s[WARP_TILES] = {}, dp[WARP_TILES] = {};
    products(s, own_first, top, stage.first);
    if constexpr (ADDS_DS) products(dp, own_second, top, stage.second);
    UNROLL for (int t = 0; t < WARP_TILES; ++t) {
      if constexpr (BACKWARD) {
        rows[t].differentiate(p, tile, step, scale, stage.statistics, s[t], dp[t]);
      } else {
        rows[t].shrink(accum[t], rows[t].exponentiate(p, tile, step, scale, s[t]));
      }
    }
    if constexpr (ADDS_DS) add(accum, 0, dp, stage.first);
    if constexpr (ADDS_P) add(accum, ADDS_DS, s, stage.second);
  }

  __syncthreads();  // the stages now serve the epilogue
  UNROLL for (int t = 0; t < WARP_TILES && has_rows; ++t) {
    rows[t].finish(p, tile, scale, accum[t], shared + warp * STAGING_BYTES);
  }
}
