// How a block of a patch kernel goes through its work. It keeps to COLUMNS of the result's channels
// and the CHANNELS that those read. With the others of its team it shares out the tiles, which are
// DOWN x ACROSS positions of one image.

constexpr int FILTER_ROWS = TAPS[0], ROW_TAPS = TAPS[1], ALL_TAPS = FILTER_ROWS * ROW_TAPS;
constexpr int STRIDE_Y = STRIDE[0], STRIDE_X = STRIDE[1];
constexpr int DILATION_Y = DILATION[0], DILATION_X = DILATION[1];

using Stored = decltype(Params::x)::Stored;
using InputPatch = Patch<decltype(Params::x), SPAN[0], SPAN[1], CHANNELS>;

struct Block {
  Index member, column, channel;

  DEV Block(const Params& p) : member(blockIdx.x) {
    column = p.slices.divmod(member) * COLUMNS;
    channel = p.filters.divide(column) * Index(p.channels);
  }
};

struct Tile {
  Index image, top, left;
  int down, across;  // how many positions exist

  DEV Tile(const Params& p, Index number) {
    const auto at = unflatten(number, p.tile_counts);
    image = at[0], top = at[1] * DOWN, left = at[2] * ACROSS;
    down = math::min<Index>(DOWN, Index(p.positions[0]) - top);
    across = math::min<Index>(ACROSS, Index(p.positions[1]) - left);
  }

  DEV bool has(int y, int x) const { return (y < down) & (x < across); }
};

struct InputStage {
  static constexpr int BYTES = InputPatch::BYTES;

  InputPatch x;

  DEV InputStage(char* start) : x{start} {}

  DEV void fetch(const Params& p, const Block& block, const Tile& tile) const {
    const Index top = tile.top * STRIDE_Y - Index(p.before[0]);
    const Index left = tile.left * STRIDE_X - Index(p.before[1]);
    x.fetch(p.x, tile.image, top, left, block.channel);
  }
};

// Visits each tile while the next one's stage travels. `prepare` runs while the first does.
template <class Stage, class Prepare, class Visit>
DEV void each_tile(const Params& p, const Block& block, char* stages, Prepare prepare,
                   Visit visit) {
  const Index team = p.team, tiles = p.tiles;
  if (block.member < tiles) Stage(stages).fetch(p, block, Tile(p, block.member));
  prepare();
  int stage = 0;
  ROLLED for (Index number = block.member; number < tiles; number += team, stage ^= 1) {
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
    if (number + team < tiles) {
      Stage(stages + (stage ^ 1) * Stage::BYTES).fetch(p, block, Tile(p, number + team));
    }
    visit(Tile(p, number), Stage(stages + stage * Stage::BYTES));
  }
}
