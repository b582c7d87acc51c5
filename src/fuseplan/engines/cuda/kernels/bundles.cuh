// How tensor cores see a convolution with few channels a group. A bundle is a group, or as many as
// have 8 channels. A unit is 8 of its channels at one tap, which is a row for ldmatrix.
// An MMA takes a pair of units.

constexpr int BUNDLE_CHANNELS = CHANNELS / BUNDLES, BUNDLE_COLUMNS = COLUMNS / BUNDLES;
constexpr int TAP_UNITS = BUNDLE_CHANNELS / 8, UNITS = ALL_TAPS * TAP_UNITS;

using Registers = Array<u32, 4>;

// In bytes, from a position's first. A unit past the end repeats the last.
DEV constexpr int unit_offset(int bundle, int unit) {
  const int real = math::min(unit, UNITS - 1), tap = real / TAP_UNITS;
  const int channel = bundle * BUNDLE_CHANNELS + real % TAP_UNITS * 8;
  return InputPatch::offset(tap / ROW_TAPS * DILATION_Y, tap % ROW_TAPS * DILATION_X, channel);
}
