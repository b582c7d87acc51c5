// Runs before attention, and notes the steps that its mask leaves empty or whole. A block takes one
// step of one tile, and a thread the same scores as it will there.

extern "C" __global__ __launch_bounds__(2 * OWN)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  grid_dependency_sync(independent_blocks);
  const auto [sequence, mask_head, slot, number] = unflatten(blockIdx.x, p.mask_sizes).items;
  const WorkTile tile(p, sequence, mask_head, slot, 0);
  if (!Steps::range(p, tile).has(number)) return;

  const int top = threadIdx.x / 32 * 16, first = tile.streamed.begin + number * STEP;
  u64 bits = 0;
  bool keeps = false, drops = false;
  if (tile.row(p, top).position < tile.own.end) {
    UNROLL for (int i = 0; i < STEP / 2; i += 2) {
      const Row own = tile.thread_row(p, top, half_of(i));
      const int other = first + threadIdx.x % 4 * 2 + column_of(i);
      const auto is_kept = keeps_at(p, score_pair(p, tile, own, mask_head, first, i));
      UNROLL for (int j = 0; j < 2; ++j) {
        const bool exists = tile.own.has(own.position) & tile.streamed.has(other + j);
        keeps |= exists & is_kept[j];
        drops |= exists & !is_kept[j];
        bits |= u64(is_kept[j]) << i + j;
      }
    }
  }
  keeps = __syncthreads_or(keeps), drops = __syncthreads_or(drops);
  if (threadIdx.x == 0) p.step_kinds[blockIdx.x] = keeps * KEEPS + drops * DROPS;
  if (HAS_BITS && keeps && drops) p.mask_bits[i64(blockIdx.x) * 2 * OWN + threadIdx.x] = bits;
}
