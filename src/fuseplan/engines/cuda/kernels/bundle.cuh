// The entry of a kernel for several problems, each of which has a stretch of the blocks.

struct Bundle {
  i64 ends[PARTS];
  Params parts[PARTS];
};

extern "C" __global__ __launch_bounds__(THREADS)
void kernel(const __grid_constant__ Bundle all, u32 independent_blocks) {
  u32 part = 0, first = 0;
  UNROLL for (int count = PARTS; count > 1; count -= count / 2) {  // bisection
    const u32 end = all.ends[part + count / 2 - 1];
    if (blockIdx.x >= end) part += count / 2, first = end;
  }
  grid_dependency_sync(independent_blocks);
  run_block(all.parts[part], blockIdx.x - first);
}
