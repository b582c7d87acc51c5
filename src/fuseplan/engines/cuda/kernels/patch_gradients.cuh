// What the patch kernels for a filter's gradient share. Each block sums over its own tiles, and
// another kernel joins the team's sums.

using GradientPatch = Patch<decltype(Params::dy), DOWN, ACROSS, COLUMNS>;

struct GradientStage : InputStage {
  static constexpr int BYTES = InputPatch::BYTES + GradientPatch::BYTES;

  GradientPatch dy;

  DEV GradientStage(char* start) : InputStage(start), dy{start + InputPatch::BYTES} {}

  DEV void fetch(const Params& p, const Block& block, const Tile& tile) const {
    InputStage::fetch(p, block, tile);
    dy.fetch(p.dy, tile.image, tile.top, tile.left, block.column);
  }
};

// `channel` and `column` count from the block's first. A pair from two groups is dropped.
DEV void store_partial(const Params& p, const Block& block, int tap, int channel, int column,
                       float sum) {
  Index group = block.column + column;
  const bool exists = group < Index(p.dy.sizes[2]);
  const Index filter = p.filters.divmod(group);
  const Index own = block.channel + channel - group * Index(p.channels);
  const Array<Index, RANK> at = {block.member, group, own, tap / ROW_TAPS, tap % ROW_TAPS, filter};
  if (exists && own >= 0 && own < Index(p.channels)) p.out0.base[p.out0.offset(at)] = sum;
}
