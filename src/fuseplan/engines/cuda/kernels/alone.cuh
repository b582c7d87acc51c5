// The entry of a kernel whose blocks all work on one problem.

extern "C" __global__ __launch_bounds__(THREADS)
void kernel(const __grid_constant__ Params p, bool is_independent) {
  const GridDependency dependency(is_independent);
  run_block(p, blockIdx.x);
}
