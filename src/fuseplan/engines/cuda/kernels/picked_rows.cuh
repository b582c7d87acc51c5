// Loads `a` for wgmma.cuh when a gather picks its rows, which Hopper's TMA cannot follow. The
// producer's whole warpgroup copies them, and swizzles them as the TMA would.

struct PickedRow {
  static constexpr int COUNT = 1;

  Array<Index, 1> at;

  template <class X> DEV auto load(const X& x) const { return read<1>(x, x.offset(at), 0); }
};

struct PickedRows {
  static constexpr int TURNS = TILE_M / 16, VECTOR = TILE_K / 8;

  Index offsets[TURNS];

  static DEV int row() { return threadIdx.x % 128 / 8; }

  template <class P> DEV PickedRows(const P& p, const WorkTile& tile) {
    if constexpr (PICKS) {
      UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        const Index own = math::min(tile.m + 16 * turn + row(), Index(p.m) - 1);
        offsets[turn] = row_at(p, PickedRow{{own}})[0];
      }
    }
  }

  template <class P> DEV void load(const P& p, Index k_tile, u32 stage, Barrier done) const {
    if constexpr (PICKS) {
      const int vector = threadIdx.x % 8;
      const Index k = k_tile * TILE_K + vector * VECTOR;
      const u32 target = stage + row() * ROW_BYTES + (vector ^ row() % 8) * 16;
      UNROLL for (int turn = 0; turn < TURNS; ++turn) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(target + 16 * turn * ROW_BYTES), "l"(p.table + (offsets[turn] + k)),
                        "r"(k < Index(p.channels) ? 16 : 0) : "memory");
      }
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                   :: "r"(done.address) : "memory");
    }
  }
};
