// Hopper's building blocks: barriers, the tensor memory accelerator (TMA) and warpgroup MMA.
//
// In a Hopper kernel, the first CONSUMERS warpgroups multiply and run the epilogue. The producer,
// after them, issues TMA loads into a pipeline of stages. Tiles are rows of 128 bytes, swizzled.

struct alignas(64) TensorMap { u64 opaque[16]; };

constexpr int ROW_BYTES = 128;
constexpr int SLAB_BYTES = 64 * ROW_BYTES;  // 64 rows: one MMA's share of a

// An mbarrier: it lies in shared memory, counts arrivals and bytes, and has two phases in turn.
struct Barrier {
  u32 address;

  DEV void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :: "r"(address), "r"(arrivals) : "memory");
  }

  DEV void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory");
  }

  // The barrier at the same address in a block of this cluster.
  DEV void arrive_in_block(int rank) const {
    const u32 remote = address_in_block(address, rank);
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(remote) : "memory");
  }

  DEV void arrive_and_expect_tx(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(address), "r"(bytes) : "memory");
  }

  DEV void wait(int phase) const {
    asm volatile("{\n"
                 "  .reg .pred done;\n"
                 "  again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "  @!done bra again;\n"
                 "}" :: "r"(address), "r"(phase) : "memory");
  }
};

// A position in a circle of `count` buffers. Each has a barrier for "full" and one for "empty".
template <int STAGES> struct Pipeline {
  static constexpr int BARRIER_BYTES = 16 * STAGES;

  u32 barriers;
  u32 count = STAGES, stage = 0, phase = 0;

  DEV Barrier full() const { return {barriers + 16 * stage}; }
  DEV Barrier empty() const { return {barriers + 16 * stage + 8}; }

  DEV void init(int readers, int writers = 1) const {
    UNROLL for (int i = 0; i < STAGES; ++i) {
      Barrier{barriers + 16 * i}.init(writers);
      Barrier{barriers + 16 * i + 8}.init(readers);
    }
  }

  // A new barrier counts as having ended the phase before its first, so the first lap never waits.
  DEV void producer_acquire() const { empty().wait(phase ^ 1); }
  DEV void consumer_wait() const { full().wait(phase); }

  DEV void advance() {
    if (++stage == count) stage = 0, phase ^= 1;
  }

  DEV void skip(u32 steps) {
    phase ^= (stage + steps) / count & 1;
    stage = (stage + steps) % count;
  }
};

// Makes new barriers visible to the TMA, and to all threads of this many blocks.
template <int BLOCKS = 1> DEV void publish_barriers() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  if constexpr (BLOCKS > 1) {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  } else {
    __syncthreads();
  }
}

// The swizzle repeats every 1024 bytes, so tiles start at multiples of that.
DEV char* aligned_shared_memory() {
  extern __shared__ char shared[];
  return shared + (-shared_address(shared) & 1023);
}

// The shuffle tells the compiler that a whole warp takes the same branch.
DEV int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// A lone consumer's producer is one warp, which has no registers to give.
DEV void become_producer() {
  if constexpr (CONSUMERS == 2) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
  if constexpr (CONSUMERS == 3) asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
}

DEV void become_consumer() {
  if constexpr (CONSUMERS == 2) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  if constexpr (CONSUMERS == 3) asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
}

DEV void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
}

// Coordinates run from the innermost axis. Whatever lies outside the tensor reads as zero.
// The box arrives in each of the cluster's first MULTICAST blocks, or else in this one.
template <int MULTICAST = 1>
DEV void tma_load(u32 target, const TensorMap& map, Barrier done, int x, int y, int z, int w) {
  if constexpr (MULTICAST > 1) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;"
                 :: "r"(target), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w),
                    "h"(u16((1 << MULTICAST) - 1)) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2];"
                 :: "r"(target), "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
  }
}

// Brings a box into the L2 cache. That is right even while an earlier kernel writes it.
DEV void tma_prefetch(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               :: "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

// A row of channels at consecutive window positions, from the one at `corner`, each moved by `tap`.
template <int N>
DEV void tma_load_im2col(u32 target, const TensorMap& map, Barrier done, int channel,
                         const Array<int, N>& corner, int image, const Array<u16, N>& tap) {
#define IM2COL(rank) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
  if constexpr (N == 1) {
    asm volatile(IM2COL("3d") " [%0], [%1, {%3, %4, %5}], [%2], {%6};"
                 :: "r"(target), "l"(&map), "r"(done.address),
                    "r"(channel), "r"(corner[0]), "r"(image), "h"(tap[0]) : "memory");
  } else if constexpr (N == 2) {
    asm volatile(IM2COL("4d") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                 :: "r"(target), "l"(&map), "r"(done.address),
                    "r"(channel), "r"(corner[1]), "r"(corner[0]), "r"(image),
                    "h"(tap[1]), "h"(tap[0]) : "memory");
  } else {
    asm volatile(IM2COL("5d") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
                 :: "r"(target), "l"(&map), "r"(done.address),
                    "r"(channel), "r"(corner[2]), "r"(corner[1]), "r"(corner[0]), "r"(image),
                    "h"(tap[2]), "h"(tap[1]), "h"(tap[0]) : "memory");
  }
}

// How wgmma finds a tile in shared memory. Adding bytes / 16 to it moves the tile's start.
// `pitch`, the stride byte offset, separates groups of 8 rows. The leading byte offset, `slab`,
// separates groups of 64 along M or N if the tile is MN-major, and is ignored if it is K-major.
DEV u64 matrix_descriptor(u32 address, int pitch = 8 * ROW_BYTES, int slab = SLAB_BYTES) {
  constexpr u64 SWIZZLE_128 = 1ull << 62;
  const u64 start = (address & 0x3FFFF) >> 4;
  return start | u64(slab >> 4) << 16 | u64(pitch >> 4) << 32 | SWIZZLE_128;
}

DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEV void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from reading the accumulators before the wait that precedes this call.
template <int COUNT> DEV void fence_operands(float (&accum)[COUNT]) {
  UNROLL for (float& value : accum) asm volatile("" : "+f"(value) :: "memory");
}

template <int SLABS, int COUNT> DEV void fence_operands(float (&accum)[SLABS][COUNT]) {
  UNROLL for (int slab = 0; slab < SLABS; ++slab) fence_operands(accum[slab]);
}

// A warpgroup zeroes the rows from `first` on in SLABS of ROWS each, and meets at a named barrier.
// The TMA brings whatever lies past a sequence's end, and zero times NaN would be NaN.
template <int SLABS, int ROWS> DEV void clear_rows(u32 address, int first, int barrier) {
  constexpr int PITCH = ROWS * ROW_BYTES;
  if (first >= ROWS) return;
  ROLLED for (int at = first * ROW_BYTES + threadIdx.x % 128 * 16; at < PITCH; at += 128 * 16) {
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};"
                   :: "r"(address + slab * PITCH + at), "r"(0) : "memory");
    }
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  asm volatile("bar.sync %0, 128;" :: "r"(barrier) : "memory");
}
