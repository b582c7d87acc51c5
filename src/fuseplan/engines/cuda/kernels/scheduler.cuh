// The persistent tile scheduler of wgmma.cuh. A cluster starts at `first_tile()`, and takes every
// `clusters()`-th tile from there. Tiles are numbered through a matrix, the batch, then the splits.

DEV int first_tile() { return blockIdx.x / (CLUSTER * CLUSTER_K); }
DEV int clusters() { return gridDim.x / (CLUSTER * CLUSTER_K); }
DEV int cluster_rank() { return blockIdx.x % CLUSTER; }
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
    const u32 height = math::min<Index>(SWIZZLE_GROUP, Index(p.m_tiles) - group * SWIZZLE_GROUP);
    own_m = ((group * SWIZZLE_GROUP + place % height) * CLUSTER + cluster_rank()) * TILE_M;
    m = math::min(own_m, Index(p.last_m));
    n = place / height * TILE_N;
  }
};
