// Any contraction on tensor cores, through mma.sync and a pipeline of cp.async copies.

using Stored = LoaderA::Stored;
using Accum = Wide<Stored>;

constexpr int SIZE = sizeof(Stored), MMA_K = 32 / SIZE;
constexpr int WARP_M = TILE_M / WARPS_M;
constexpr int WARP_N = TILE_N / (THREADS / 32 / WARPS_M);

// Ties go to even, as in the TMA and in cuDNN. Before Hopper they can only go away from zero.
DEV u32 rounded_to_tf32(u32 bits) {
  u32 rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#endif
  return rounded;
}

// An operand's tile in shared memory, in the direction of its vectors. Padding spreads the banks.
template <int TILE_MN, bool K_MAJOR, int SIZE = sizeof(Stored)> struct Staged {
  static constexpr int PITCH = K_MAJOR ? TILE_K * SIZE + (SIZE == 8 ? 32 : 16)
                                       : TILE_MN * SIZE + (SIZE == 2 ? 16 : 32);
  static constexpr int BYTES = (K_MAJOR ? TILE_MN : TILE_K) * PITCH;

  char* start;

  DEV Stored* at(int mn, int k) const {
    const int offset = K_MAJOR ? mn * PITCH + k * SIZE : k * PITCH + mn * SIZE;
    return reinterpret_cast<Stored*>(start + offset);
  }

  // A fragment of 16 x MMA_K. Register i holds `mn` + 8 * (i % 2) and up, of the first or (i >= 2)
  // second half of K. With doubles a register spans all of K, so there are two of those.
  // An MMA's two registers of `b` are loaded as neighbours, or they would have to be moved.
  template <bool IS_B> DEV auto registers(int mn, int k) const {
    const int lane = threadIdx.x % 32;
    const int mn_half = lane / (IS_B ? 16 : 8) % 2, k_half = lane / (IS_B ? 8 : 16) % 2;
    Array<Either<SIZE == 8, double, u32>, 4> values;
    if constexpr (SIZE == 8) {
      UNROLL for (int i = 0; i < 2; ++i) values[i] = *at(mn + 8 * i + lane / 4, k + lane % 4);
    } else if constexpr (K_MAJOR || SIZE == 2) {
      const int shift = K_MAJOR ? lane % 8 : 0;
      const Stored* row = at(mn + 8 * mn_half + shift, k + k_half * MMA_K / 2 + lane % 8 - shift);
      ldmatrix(shared_address(row), values.items, !K_MAJOR);
      if constexpr (IS_B) values = {values[0], values[2], values[1], values[3]};
    } else {
      UNROLL for (int i = 0; i < 4; ++i) {
        const Stored* element = at(mn + i % 2 * 8 + lane / 4, k + i / 2 * 4 + lane % 4);
        values[i] = *reinterpret_cast<const u32*>(element);
      }
    }
    if constexpr (SIZE == 4) {
      UNROLL for (int i = 0; i < 4; ++i) values[i] = rounded_to_tf32(values[i]);
    }
    return values;
  }
};

using StagedA = Staged<TILE_M, A_K_MAJOR || A_WIDTH == 1>;
using StagedB = Staged<TILE_N, B_K_MAJOR || B_WIDTH == 1>;
constexpr int STAGE_BYTES = StagedA::BYTES + StagedB::BYTES;

template <int WIDTH, class Loader, class Shared>
DEV void copy_tile(const Loader& loader, Shared tile, Index begin, Index end) {
  if constexpr (WIDTH * SIZE >= 4) {
    loader.fetch(begin, end, [&](int, int mn, int k, const Stored* address, bool exists) {
      // Interleaved taps need the L1 cache.
      cp_async<WIDTH * SIZE, INTERLEAVED>(tile.at(mn, k), address, exists);
    });
  } else {
    // Too narrow for cp.async. All loads are issued before the first store waits for one.
    using Raw = Either<WIDTH * SIZE == 2, u16, u8>;
    Raw values[Loader::VECTORS];
    loader.fetch(begin, end, [&](int number, int, int, const Stored* address, bool exists) {
      values[number] = exists ? *reinterpret_cast<const Raw*>(address) : 0;
    });
    loader.each([&](int number, int mn, int k) {
      *reinterpret_cast<Raw*>(tile.at(mn, k)) = values[number];
    });
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM)
void kernel(const __grid_constant__ Params p, u32 independent_blocks) {
  extern __shared__ __align__(128) char shared[];
  const BlockTile tile(p);
  const LoaderA a_loader(p.a, tile.batch, tile.m);
  const LoaderB b_loader(p.b, tile.batch, tile.n);
  const int steps = tile.steps();
  const int warp = threadIdx.x / 32;
  const int warp_m = warp % WARPS_M * WARP_M;
  const int warp_n = warp / WARPS_M * WARP_N;
  Accum accum[WARP_M / 16][WARP_N / 2] = {};
  BlockedAccumulator<Accum, WARP_M / 16, WARP_N / 2> blocks;

  grid_dependency_sync(independent_blocks);
  // Step s is copied STAGES - 1 turns before it is multiplied.
  ROLLED for (int step = 1 - STAGES; step < steps; ++step) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    const int ahead = step + STAGES - 1;
    if (ahead < steps) {
      char* stage = shared + ahead % STAGES * STAGE_BYTES;
      const Index begin = tile.k_begin + Index(ahead) * TILE_K;
      copy_tile<A_WIDTH>(a_loader, StagedA{stage}, begin, tile.k_end);
      copy_tile<B_WIDTH>(b_loader, StagedB{stage + StagedA::BYTES}, begin, tile.k_end);
    }
    cp_async_commit();
    if (step < 0) continue;

    const StagedA a{shared + step % STAGES * STAGE_BYTES};
    const StagedB b{a.start + StagedA::BYTES};
    UNROLL for (int k = 0; k < TILE_K; k += MMA_K) {
      decltype(b.registers<true>(0, 0)) right[WARP_N / 16];
      UNROLL for (int j = 0; j < WARP_N / 16; ++j) {
        right[j] = b.registers<true>(warp_n + 16 * j, k);
      }
      UNROLL for (int i = 0; i < WARP_M / 16; ++i) {
        const auto left = a.registers<false>(warp_m + 16 * i, k);
        UNROLL for (int j = 0; j < WARP_N / 8; ++j) {
          mma_sync<Stored>(&accum[i][4 * j], left, right[j / 2], j % 2);
        }
      }
    }
    blocks.after_step(accum);
  }
  blocks.finish(accum);

  __syncthreads();  // the stages now serve the epilogue
  // The rows move up each turn, so the epilogue is compiled once and stays in registers.
  ROLLED for (int i = 0; i < WARP_M / 16; ++i) {
    const MatrixRows rows{tile.rows_before, tile.m + warp_m + 16 * i, Index(p.a.mn_size)};
    const Index column = tile.n + warp_n;
    const auto fetched = prefetch_epilogue<WARP_N, true>(p, rows, column);
    run_epilogue<WARP_N>(p, rows, column, accum[0], fetched, shared + warp * STAGING_BYTES);
    UNROLL for (int below = 1; below < WARP_M / 16; ++below) {
      UNROLL for (int j = 0; j < WARP_N / 2; ++j) accum[below - 1][j] = accum[below][j];
    }
  }
}
