// Runs before attention, and notes the steps that its mask leaves empty or whole. A block writes
// one word, of which each warp takes a step. Its lanes lie along the keys.

constexpr int TILE_QUERIES = BY_KEYS ? STEP : OWN, TILE_KEYS = BY_KEYS ? OWN : STEP;
constexpr int ROWS_AT_ONCE = 8;

// Whether the mask keeps a score of this step, and whether it drops one.
DEV MaskWord inspect(const Params& p, const WorkTile& tile, int step) {
  const Stretch queries = BY_KEYS ? tile.streamed : tile.own;
  const Stretch keys = BY_KEYS ? tile.own : tile.streamed;
  const int streamed = tile.streamed.begin + step * STEP;
  const int first_key = BY_KEYS ? tile.row(p, 0).position : streamed;
  const auto query = [&](int i) { return BY_KEYS ? Row{tile.head, streamed + i} : tile.row(p, i); };
  bool keeps = false, drops = false;
  ROLLED for (int top = 0; top < TILE_QUERIES; top += ROWS_AT_ONCE) {
    UNROLL for (int i = 0; i < ROWS_AT_ONCE; ++i) {
      const Row row = query(top + i);
      UNROLL for (int left = 0; left < TILE_KEYS; left += 64) {
        const int shift = left + threadIdx.x % 32 * 2, key = first_key + shift;
        const ScorePair<3> pair{p, {tile.sequence, row.head, row.position, key}};
        const auto is_kept = keeps_at(p, pair);
        UNROLL for (int j = 0; j < 2; ++j) {
          const bool exists = queries.has(row.position) & keys.has(key + j) & (shift < TILE_KEYS);
          keeps |= exists & is_kept[j];
          drops |= exists & !is_kept[j];
        }
      }
    }
    keeps = __any_sync(~0u, keeps), drops = __any_sync(~0u, drops);
    if ((keeps & drops) || query(top).position + 1 >= queries.end) break;
  }
  return {keeps, drops};
}

extern "C" __global__ __launch_bounds__(1024) void kernel(const __grid_constant__ Params p) {
  __shared__ MaskWord word;
  if (threadIdx.x == 0) word = {};
  __syncthreads();
  grid_dependency_sync();
  const auto at = unflatten(blockIdx.x, p.mask_sizes);
  const WorkTile tile(p, at[0], at[1], at[2], 0);
  const int warp = threadIdx.x / 32, step = at[3] * 32 + warp;
  if (Steps::range(p, tile).has(step)) {
    const MaskWord own = inspect(p, tile, step);
    if (threadIdx.x % 32 == 0) {
      atomicOr(&word.keeps, own.keeps << warp);
      atomicOr(&word.drops, own.drops << warp);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) mask_words(p, tile, tile.head)[at[3]] = word;
}
