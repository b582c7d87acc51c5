// The persistent tile scheduler of wgmma.cuh. A cluster starts at `first_tile()`, and takes every
// `clusters()`-th tile from there. Tiles are numbered through a matrix, the batch, then the splits.

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
static_assert(CLUSTER_M == 1 || CLUSTER_N == 1);

DEV int first_tile() { return blockIdx.x / (CLUSTER * CLUSTER_K); }
DEV int clusters() { return gridDim.x / (CLUSTER * CLUSTER_K); }
DEV int cluster_m_rank() { return blockIdx.x % CLUSTER_M; }
DEV int cluster_n_rank() { return blockIdx.x % CLUSTER_N; }
DEV int cluster_k_rank() { return blockIdx.x % CLUSTER_K; }

// A swizzle group's rows of tiles are finished together, so their operands stay in the L2 cache.
// The TMA is slow to fill rows that do not exist, so the last tile moves back to `last_m`. It
// leaves the rows before `own_m` to the tile above.
struct WorkTile {
  Index m, own_m, n, batch, first_k_tile;
  Index rows_before;  // in the epilogue's count, which runs through splits and batches

  DEV WorkTile(const Params& p, Index flat) {
    Index group = p.matrix_tiles.divmod(flat);
    rows_before = flat * Index(p.m);
    batch = p.batches.divmod(flat);
    first_k_tile = (flat * CLUSTER_K + cluster_k_rank()) * Index(p.k_tiles);
    const u32 place = p.group_tiles.divmod(group);
    const Index top = group * Index(p.swizzle_group);
    const u32 height = math::min(Index(p.swizzle_group), Index(p.m_tiles) - top);
    own_m = ((top + place % height) * CLUSTER_M + cluster_m_rank()) * TILE_M;
    m = math::min(own_m, Index(p.last_m));
    n = (place / height * CLUSTER_N + cluster_n_rank()) * TILE_N;
  }
};
