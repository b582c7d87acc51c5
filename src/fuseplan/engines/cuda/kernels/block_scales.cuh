// The scales of FP8 operands, for wgmma.cuh. Each is for whole K tiles, or for all of K, so it
// applies to their sums. One of `b` is for whole parts of a tile, unless there are COLUMN_SCALES.

enum Scaling { UNSCALED, BY_K_TILE, AT_END };

template <int SLABS, int PARTS> struct BlockScales {
  static constexpr int WIDTH = TILE_N / PARTS, PRODUCT_PARTS = PARTS / PRODUCTS;

  Index row_offsets[2 * SLABS], part_offsets[PARTS], b_offset;
  float rows[2 * SLABS], parts[PARTS];

  // What lies past an edge takes the last scale.
  template <class X>
  static DEV Index offset(const X& x, const FastDivmod& block, Index batch, Index at, Index size) {
    return x.offset(Array<Index, 2>{batch, block.divide(math::min(at, size - 1))});
  }

  template <class P>
  static DEV Index column_offset(const P& p, const WorkTile& tile, int part, int shift) {
    const Index column = tile.n + part % PRODUCT_PARTS * WIDTH + shift;
    return offset(p.b_scales[0], p.b_block[0], tile.batch, column, p.n);
  }

  // For the calling thread's rows of the slabs from `top` on.
  template <class P> DEV BlockScales(const P& p, const WorkTile& tile, int top) {
    if constexpr (SCALING != UNSCALED) {
      const Index first = tile.m + top + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
      UNROLL for (int i = 0; i < 2 * SLABS; ++i) {
        const Index row = first + i / 2 * 64 + i % 2 * 8;
        row_offsets[i] = offset(p.a_scales[0], p.a_block[0], tile.batch, row, p.m);
      }
      UNROLL for (int i = 0; i < PARTS; ++i) part_offsets[i] = column_offset(p, tile, i, 0);
    }
  }

  template <class P> DEV void fetch(const P& p, Index k_tile) {
    if constexpr (SCALING != UNSCALED) {
      k_tile = math::min(k_tile, Index(p.last_k_tile));
      const Index a_offset = p.a_block[1].divide(k_tile) * p.a_scales[0].step(2);
      b_offset = p.b_block[1].divide(k_tile) * p.b_scales[0].step(2);
      UNROLL for (int i = 0; i < 2 * SLABS; ++i) {
        rows[i] = read_one(p.a_scales[0].base + (row_offsets[i] + a_offset));
      }
      UNROLL for (int i = 0; i < PARTS && !COLUMN_SCALES; ++i) {
        parts[i] = read_one(p.b_scales[i / PRODUCT_PARTS].base + (part_offsets[i] + b_offset));
      }
    }
  }

  // Of the thread's i-th sum in a part of a slab.
  template <class P>
  DEV float factor(const P& p, const WorkTile& tile, int slab, int part, int i) const {
    const float of_row = rows[2 * slab + i / 2 % 2];
    if constexpr (COLUMN_SCALES) {
      const Index at = column_offset(p, tile, part, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
      return of_row * read_one(p.b_scales[part / PRODUCT_PARTS].base + (at + b_offset));
    }
    return of_row * parts[part];
  }
};
