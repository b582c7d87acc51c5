// What a warp does between attention's matmuls, on 16 rows of scores as tensor cores leave them.
//
// A tile has own operands, and two that stream. The first of each side give the scores, and the
// second ones dP. The probabilities then multiply the second that streams, and dS the first:
//
//   result   own     streamed   adds
//   y        q       k, v       P v
//   dq       q, dy   k, v       dS k
//   dk, dv   k, v    q, dy      dS q, P dy
//
// Without a formula for the score, the scale is folded into the argument of exp2.

#define INFINITE __int_as_float(0x7F800000)

constexpr float LOG2_E = 1.442695041f, LN_2 = 0.693147181f;
constexpr int ACCUMULATORS = ADDS_DS + ADDS_P;

using Scores = float[STEP / 2];
using Packed = Array<Array<u32, 4>, STEP * sizeof(Stored) / 32>;  // the same, as a matmul's `a`
using Accum = float[ACCUMULATORS][COLUMNS / 2];

// In FP8, probabilities are larger by so many powers of two, which keeps small ones from vanishing.
constexpr float HEADROOM = is_fp8<Stored> ? 8 : 0;

DEV u32 pack_four(const float* x) {
  u32 word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word) : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return word;
}

// In an FP8 `a`, a thread has four neighbouring columns. Of the scores, it has two in every eight.
DEV void pack_fp8(const Scores& scores, Packed& packed) {
  const int lane = threadIdx.x % 4, source = lane % 2 * 2 + lane / 2;
  UNROLL for (int i = 0; i < STEP / 2; i += 8) {
    const u32 left = pack_four(scores + i), right = pack_four(scores + i + 4);
    const u32 first = __shfl_sync(~0u, lane % 2 ? right : left, source, 4);
    const u32 second = __shfl_sync(~0u, lane % 2 ? left : right, source ^ 1, 4);
    packed[i / 16][i / 4 % 4] = __byte_perm(first, second, lane < 2 ? 0x5410 : 0x1054);
    packed[i / 16][i / 4 % 4 + 1] = __byte_perm(first, second, lane < 2 ? 0x7632 : 0x3276);
  }
}

DEV void pack(const Scores& scores, Packed& packed) {
  if constexpr (is_fp8<Stored>) return pack_fp8(scores, packed);
  UNROLL for (int i = 0; i < STEP / 2; i += 2) {
    packed[i / 8][i / 2 % 4] = pack_pair<Stored>(scores[i], scores[i + 1]);
  }
}

template <class Combine> DEV float across_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}

DEV float scale_of(const Params& p) { return scale_at(p, ScorePair<3>{p})[0]; }

// A query's lse, in the units of the scores, and its delta. With no key, its probabilities are 0.
struct Statistic {
  float lse, delta;

  static DEV Statistic of(const Params& p, const WorkTile& tile, Row row) {
    if (!(BY_KEYS ? tile.streamed : tile.own).has(row.position)) return {INFINITE, 0};
    const float lse = element(p.lse, tile.sequence, row.head, row.position);
    const float delta = element(p.delta, tile.sequence, row.head, row.position);
    if (lse == -INFINITE) return {INFINITE, 0};
    return {HAS_SCORE ? lse : lse * LOG2_E, delta};
  }
};

// The rows from `top` on, as the epilogue counts them.
struct ResultRows {
  const Params& p;
  const WorkTile& tile;
  int top;

  DEV Index operator()(int i) const {
    const Row row = tile.row(p, top + i);
    const Index head = tile.batch(p) * Index(p.result_heads) + row.head;
    const Index length = BY_KEYS ? p.keys : p.queries;
    return row.position < tile.last ? head * length + row.position : -1;
  }
};

// A warp's part of a step of the bias, with a row for each query. It is staged because loads of a
// thread's own two elements would waste most of each line, and few warps could hide the wait.
using BiasMatrix = Matrix<BY_KEYS ? STEP : 16, BY_KEYS ? 16 : STEP>;

// A thread's two rows. One that its sequence lacks may hold anything, until it ends as zeros.
struct WarpRows {
  int top;
  // Forward: the largest score so far, and this thread's part of the sum of the exponentials.
  float largest[2] = {-INFINITE, -INFINITE}, total[2] = {};
  Statistic statistics[2];  // for dq
  u64 kept;                 // with HAS_BITS, those of this step
  BiasMatrix bias;          // with HAS_STAGED

  DEV Row row(const Params& p, const WorkTile& tile, int half) const {
    return tile.thread_row(p, top, half);
  }

  DEV void start(const Params& p, const WorkTile& tile, int first_row) {
    top = first_row;
    UNROLL for (int half = 0; half < 2 && BACKWARD && !BY_KEYS; ++half) {
      statistics[half] = Statistic::of(p, tile, row(p, tile, half));
    }
  }

  // Before a step's first matmul, which hides the loads.
  DEV void fetch(const Params& p, const WorkTile& tile, const Steps& step) {
    if constexpr (HAS_STAGED) fetch_bias(p, tile, step);
    if (!HAS_BITS || !step.is_masked()) return;
    kept = p.mask_bits[i64(step.place(p, tile)) * 2 * OWN + 2 * top + threadIdx.x % 32];
  }

  DEV void fetch_bias(const Params& p, const WorkTile& tile, const Steps& step) const {
    const int head = step.streamed_head(p, tile);
    const auto corner = score_place(tile, tile.row(p, top), head, step.first(tile));
    const auto* const first = p.bias.base + p.bias.offset(corner);
    const int queries = int(p.queries) - corner[2], keys = int(p.keys) - corner[3];
    __syncwarp();  // the last step's has been read
    bias.fetch<32, false>(keys, [&](int row) {
      return RowSource{first + row * p.bias.step(2), row < queries};
    });
    cp_async_commit();
  }

  // The bias of each two values.
  DEV Array<u32, STEP / 4> staged_pairs() const {
    Array<u32, STEP / 4> pairs = {};
    if constexpr (HAS_STAGED) {
      cp_async_wait<0>();
      __syncwarp();
      UNROLL for (int k = 0; k < STEP / 16; ++k) {
        const auto words = bias.squares<BY_KEYS>(BY_KEYS * 16 * k, !BY_KEYS * k, BY_KEYS);
        UNROLL for (int j = 0; j < 4; ++j) pairs[4 * k + j] = words[j];
      }
    }
    return pairs;
  }

  // Of values i and i + 1.
  DEV auto site(const Params& p, const WorkTile& tile, const Steps& step, int i,
                u32 staged = 0) const {
    const Row own = row(p, tile, half_of(i));
    return score_pair(p, tile, own, step.streamed_head(p, tile), step.first(tile), i, staged);
  }

  DEV void mask(const Params& p, const WorkTile& tile, const Steps& step, Scores& values,
                float hidden) const {
    const int first = step.first(tile), room = tile.streamed.end - first;
    const int lowest = tile.row(p, top + 15).position + tile.low - first;
    const int highest = tile.row(p, top).position + tile.high - first;
    if (lowest > 0 || highest < STEP - 1 || room < STEP) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int shift = threadIdx.x % 4 * 2, from = row(p, tile, half).position - first - shift;
        const int low = from + tile.low, high = math::min(from + tile.high, room - 1 - shift);
        UNROLL for (int i = 0; i < STEP / 2; ++i) {
          if (half_of(i) == half && (column_of(i) < low || column_of(i) > high)) values[i] = hidden;
        }
      }
    }
    if (!step.is_masked()) return;
    if constexpr (HAS_BITS) {
      UNROLL for (int i = 0; i < STEP / 2; ++i) {
        if (!(u32(kept >> i / 32 * 32) & 1u << i % 32)) values[i] = hidden;
      }
    } else {
      UNROLL for (int i = 0; i < STEP / 2; i += 2) {
        const auto keeps = keeps_at(p, site(p, tile, step, i));
        UNROLL for (int j = 0; j < 2; ++j) values[i + j] = keeps[j] ? values[i + j] : hidden;
      }
    }
  }

  // The online softmax. Products become exponentials, and it gives what the earlier shrink by.
  DEV Array<float, 2> exponentiate(const Params& p, const WorkTile& tile, const Steps& step,
                                   float scale, Scores& s) {
    if (HAS_SCORE || !(scale > 0)) {
      const auto staged = staged_pairs();
      UNROLL for (int i = 0; i < STEP / 2; i += 2) {
        const float scaled[2] = {s[i] * scale, s[i + 1] * scale};
        const auto scores = score_at(p, site(p, tile, step, i, staged[i / 2]), scaled);
        s[i] = scores[0], s[i + 1] = scores[1];
      }
      scale = 1;
    }
    mask(p, tile, step, s, -INFINITE);
    const float unit = HAS_SCORE ? 1 : scale * LOG2_E;
    float highs[4] = {s[0], s[1], s[2], s[3]}, shifts[2];
    UNROLL for (int i = 4; i < STEP / 2; ++i) highs[i % 4] = fmaxf(highs[i % 4], s[i]);
    Array<float, 2> shrinks;
    UNROLL for (int half = 0; half < 2; ++half) {
      const float own = fmaxf(highs[2 * half], highs[2 * half + 1]), old = largest[half];
      const float high = across_row(own, [](float a, float b) { return fmaxf(a, b); });
      largest[half] = fmaxf(old, high * unit);
      shifts[half] = largest[half] == -INFINITE ? 0 : largest[half];
      shrinks[half] = approximate_exp2((old - shifts[half]) * (HAS_SCORE ? LOG2_E : 1));
      total[half] *= shrinks[half];
      if (HEADROOM > 0) shifts[half] -= HEADROOM * (HAS_SCORE ? LN_2 : 1);
    }
    UNROLL for (int i = 0; i < STEP / 2; ++i) {
      s[i] = exponential(s[i], unit, shifts[half_of(i)]);
      total[half_of(i)] += s[i];
    }
    UNROLL for (int i = 0; i < STEP / 2 && HAS_FACTOR; i += 2) {
      const auto factors = factor_at(p, site(p, tile, step, i));
      s[i] *= factors[0], s[i + 1] *= factors[1];
    }
    return shrinks;
  }

  // A formula may give the least float, which would overflow if it were scaled first.
  static DEV float exponential(float score, float unit, float shift) {
    return approximate_exp2(HAS_SCORE ? (score - shift) * LOG2_E : fmaf(score, unit, -shift));
  }

  static DEV void shrink(Accum& accum, const Array<float, 2>& by) {
    if (!__any_sync(~0u, (by[0] != 1) | (by[1] != 1))) return;  // as in most later steps
    UNROLL for (int i = 0; i < COLUMNS / 2; ++i) accum[0][i] *= by[half_of(i)];
  }

  // Products become probabilities, and dP becomes dS. BY_KEYS, `streamed` has the queries'.
  DEV void differentiate(const Params& p, const WorkTile& tile, const Steps& step, float scale,
                         const Statistic* streamed, Scores& s, Scores& dp) const {
    const auto statistic = [&](int i) {
      if constexpr (!BY_KEYS) return statistics[half_of(i)];
      const auto pairs = reinterpret_cast<const Bits<float, 4>*>(streamed);
      const Bits<float, 4> pair = pairs[i / 4 * 4 + threadIdx.x % 4];
      return Statistic{pair.get(i % 2 * 2), pair.get(i % 2 * 2 + 1)};
    };
    const auto staged = staged_pairs();
    UNROLL for (int i = 0; i < STEP / 2; i += 2) {
      const auto at = site(p, tile, step, i, staged[i / 2]);
      const float scaled[2] = {s[i] * scale, s[i + 1] * scale};
      const auto scores = score_at(p, at, scaled), slopes = slope_at(p, at, scaled);
      const auto factors = factor_at(p, at);
      UNROLL for (int j = 0; j < 2; ++j) {
        const Statistic own = statistic(i + j);
        const float weight = exponential(HAS_SCORE ? scores[j] : s[i + j], scale * LOG2_E, own.lse);
        s[i + j] = weight * factors[j];
        if constexpr (ADDS_DS) {
          const float gradient = weight * (dp[i + j] * factors[j] - own.delta) * slopes[j];
          dp[i + j] = HAS_SCORE && weight == 0 ? 0 : gradient;  // a slope may be NaN there
        }
      }
    }
    if constexpr (ADDS_P) mask(p, tile, step, s, 0);
    if constexpr (ADDS_DS) mask(p, tile, step, dp, 0);
  }

  // Stores the lse, and gives what the row is to be multiplied by.
  DEV float normalizer(const Params& p, const WorkTile& tile, int half) const {
    const Row own = row(p, tile, half);
    float high = largest[half] * (HAS_SCORE ? 1 : LN_2), kept = 1;
    if (HEADROOM > 0) high -= HEADROOM * LN_2;
    float sum = across_row(total[half], [](float a, float b) { return a + b; });
    const float sink = HAS_SINKS && tile.split == 0 ? element(p.sinks, 0, own.head) : -INFINITE;
    if (sink != -INFINITE) {
      const float both = fmaxf(high, sink);
      kept = expf(high - both);
      sum = sum * kept + expf(sink - both), high = both;
    }
    if (HAS_LSE && own.position < tile.last && threadIdx.x % 4 == 0) {
      const Index offset = p.lse.offset(Array<Index, 3>{tile.batch(p), own.head, own.position});
      p.lse.base[offset] = tile.own.has(own.position) ? high + logf(sum) : -INFINITE;
    }
    return sum == 0 && !IS_STRICT ? 0 : kept * approximate_reciprocal(sum);
  }

  DEV void finish(const Params& p, const WorkTile& tile, float scale, Accum& accum,
                  char* staging) const {
    const ResultRows rows{p, tile, top};
    const auto fetched = prefetch_epilogue<COLUMNS, false>(p, rows, 0);
    UNROLL for (int half = 0; half < 2; ++half) {
      const float factor = BACKWARD ? scale : normalizer(p, tile, half);
      const bool exists = tile.own.has(row(p, tile, half).position) && (BACKWARD || factor != 0);
      UNROLL for (int which = 0; which < ACCUMULATORS; ++which) {
        const bool is_scaled = !BACKWARD || (ADDS_DS && which == 0);
        UNROLL for (int i = 0; i < COLUMNS / 2; ++i) {
          if (half_of(i) != half) continue;
          accum[which][i] = !exists ? 0 : is_scaled ? accum[which][i] * factor : accum[which][i];
        }
      }
    }
    run_epilogue<COLUMNS>(p, rows, 0, &accum[0][0], fetched, staging);
  }
};

// The page that holds a key, and its place there.
template <bool PAGED> DEV Array<int, 2> located(const Params& p, const WorkTile& tile, int key) {
  if constexpr (!PAGED) return {tile.sequence, key};
  Index number = math::min(key, int(p.keys) - 1);
  const int place = p.page_size.divmod(number);
  return {clamped(element(p.page_table, tile.sequence, 0, number), 0, int(p.pages) - 1), place};
}
