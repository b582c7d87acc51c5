// Reads a buffer of zeros, which leaves the L2 cache full of lines that nobody wants.

struct Params { int4* zeros; };

extern "C" __global__ void kernel(Params p) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");  // see grid_dependency_sync
#endif
  int4* const mine = p.zeros + blockIdx.x * blockDim.x + threadIdx.x;
  if (mine->x) mine->x = 0;  // never, but the compiler cannot know
}
