// A reduction by CUB's collectives. LANES threads, a warp or the block, take one segment: a row,
// or one of its splits. The last axis of `shape` numbers those.

#include <cub/block/block_load.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/thread/thread_reduce.cuh>
#include <cub/warp/warp_reduce.cuh>

using Value = Wide<Stored>;
using Collective = Either<LANES == 32, cub::WarpReduce<Value>, cub::BlockReduce<Value, THREADS>>;

struct Combine {
  DEV Value operator()(Value a, Value b) const { return combine(a, b); }
};

struct alignas(WIDTH * sizeof(Stored)) Vector { Stored elements[WIDTH]; };

// Where a segment's result goes.
struct Segment {
  static constexpr int COUNT = 1;
  Array<Index, RANK> at;

  template <class X> DEV auto load(const X& x) const { return read<1>(x, x.offset(at), 0); }

  template <class X> DEV void store(const X& x, const Array<typename X::Value, 1>& values) const {
    write<1>(x, x.offset(at), 0, values.items);
  }
};

// This lane's part of a tile of `count` vectors.
template <bool IS_FULL> DEV Value fold_tile(const Vector* first, int count) {
  const int lane = threadIdx.x % LANES;
  Vector vectors[ITEMS];
  if constexpr (IS_FULL) cub::LoadDirectStriped<LANES>(lane, first, vectors);
  else cub::LoadDirectStriped<LANES>(lane, first, vectors, count, Vector{});

  Value values[ITEMS * WIDTH];
  UNROLL for (int i = 0; i < ITEMS * WIDTH; ++i) {
    const bool exists = IS_FULL || i / WIDTH * LANES + lane < count;
    values[i] = exists ? widen(vectors[i / WIDTH].elements[i % WIDTH]) : identity();
  }
  return cub::ThreadReduce(values, Combine{});
}

extern "C" __global__ __launch_bounds__(THREADS)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  __shared__ Collective::TempStorage storage[THREADS / LANES];
  grid_dependency_sync(independent_blocks);
  const Index segment = Index(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
  if (segment >= Index(p.segments)) return;

  const auto at = unflatten(segment, p.shape);
  const Stored* row = p.x;
  UNROLL for (int axis = 0; axis < RANK - 1; ++axis) row += at[axis] * Index(p.steps[axis]);
  const Vector* const vectors = reinterpret_cast<const Vector*>(row);

  constexpr int TILE = LANES * ITEMS;
  Index next = at[RANK - 1] * Index(p.span);
  const Index end = math::min(next + Index(p.span), Index(p.length));
  Value total = identity();
  for (; next + TILE <= end; next += TILE) {
    total = combine(total, fold_tile<true>(vectors + next, 0));
  }
  if (next < end) total = combine(total, fold_tile<false>(vectors + next, end - next));

  total = Collective(storage[threadIdx.x / LANES]).Reduce(total, Combine{});
  if (threadIdx.x % LANES == 0) evaluate(p, Segment{at}, &total);
}
