// The entry of a kernel whose blocks all work on one problem.

extern "C" __global__ __launch_bounds__(THREADS)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  grid_dependency_sync(independent_blocks);
  run_block(p, blockIdx.x);
}
