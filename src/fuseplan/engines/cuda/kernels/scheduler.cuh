// The persistent tile scheduler of wgmma.cuh. A cluster starts at `first_tile()`, and takes every
// `clusters()`-th tile from there. Tiles are numbered through a matrix, the batch, then the splits.
// With ENDS, each matrix of the batch is a group, which has a stretch of M or of K.

enum Ends { WHOLE, ALONG_M, ALONG_K };

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
static_assert(CLUSTER_M == 1 || CLUSTER_N == 1);

DEV int first_tile() { return blockIdx.x / (CLUSTER * CLUSTER_K); }
DEV int clusters() { return gridDim.x / (CLUSTER * CLUSTER_K); }
DEV int cluster_m_rank() { return blockIdx.x % CLUSTER_M; }
DEV int cluster_n_rank() { return blockIdx.x % CLUSTER_N; }
DEV int cluster_k_rank() { return blockIdx.x % CLUSTER_K; }

// Moves through the groups as a block's tiles do. Whatever the ends are, a stretch stays within its
// axis. ALONG_M, one more group has the rows past the last end, and nothing to multiply.
struct Cursor {
  int group = -1, begin = 0, end = 0;
  Index tiles_before = 0, tiles_after = 0;

  // Whether this tile exists. It must not lie before one that was sought earlier.
  template <class P> DEV bool seek(const P& p, Index flat) {
    if constexpr (ENDS != WHOLE) {
      const int groups = p.batches.divisor, length = p.ends_limit;
      ROLLED while (flat >= tiles_after) {
        if (group + 1 >= groups + (ENDS == ALONG_M)) return false;
        ++group;
        const i64 given = group < groups ? read_one(p.ends.base + group * p.ends.step(0)) : length;
        begin = end, end = math::min<i64>(math::max<i64>(given, begin), length);
        tiles_before = tiles_after, tiles_after += m_tiles(p) * Index(p.n_tiles);
      }
      return true;
    }
    return flat < Index(p.tiles);
  }

  DEV Index m_tiles(const Params& p) const {
    return ENDS == ALONG_M ? u32(end - begin + TILE_M - 1) / TILE_M : Index(p.m_tiles);
  }

  DEV int k_tiles(const Params& p) const {
    if (ENDS == ALONG_K) return u32(end - begin + TILE_K - 1) / TILE_K;
    return ENDS == ALONG_M && group == int(p.batches.divisor) ? 0 : int(p.k_tiles);
  }
};

// A swizzle group's rows of tiles are finished together, so their operands stay in the L2 cache.
// The TMA is slow to fill rows that do not exist, so the last tile moves back to `last_m`. It
// leaves the rows before `own_m` to the tile above.
struct WorkTile {
  Index m, own_m, end_m, n, batch, first_k_tile = 0;
  Index rows_before;  // in the epilogue's count, which runs through splits and batches
  int k_tiles, first_k, k_left;  // ALONG_K: where they start, and how much of the last one counts

  DEV WorkTile(const Params& p, Index flat, const Cursor& cursor = {}) {
    Index group = flat - cursor.tiles_before;
    if constexpr (ENDS == WHOLE) {
      group = p.matrix_tiles.divmod(flat);
      rows_before = flat * Index(p.m);
      batch = p.batches.divmod(flat);
      first_k_tile = (flat * CLUSTER_K + cluster_k_rank()) * Index(p.k_tiles);
    } else {
      batch = cursor.group;
      rows_before = ENDS == ALONG_M ? 0 : batch * Index(p.m);
    }
    const u32 place = p.group_tiles.divmod(group);
    const Index top = group * Index(p.swizzle_group);
    const u32 height = math::min(Index(p.swizzle_group), cursor.m_tiles(p) - top);
    own_m = ((top + place % height) * CLUSTER_M + cluster_m_rank()) * TILE_M;
    own_m += ENDS == ALONG_M ? cursor.begin : 0;
    end_m = ENDS == ALONG_M ? cursor.end : Index(p.m);
    m = math::min(own_m, Index(p.last_m));
    n = (place / height * CLUSTER_N + cluster_n_rank()) * (TILE_N / PRODUCTS);
    k_tiles = cursor.k_tiles(p);
    first_k = ENDS == ALONG_K ? cursor.begin : 0;
    k_left = cursor.end - cursor.begin - (k_tiles - 1) * TILE_K;
  }
};
