// Any contraction on tensor cores, through mma.sync and a pipeline of cp.async copies.

using Stored = LoaderA::Stored;
using Sum = Wide<Stored>;

constexpr int SIZE = sizeof(Stored), MMA_DEPTH = 32 / SIZE;
constexpr int WARP_ROWS = TILE_ROWS / WARPS_DOWN;
constexpr int WARP_COLUMNS = TILE_COLUMNS / (THREADS / 32 / WARPS_DOWN);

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
template <int LINES, bool BY_LINE, int SIZE = sizeof(Stored)> struct Staged {
  static constexpr int PITCH = BY_LINE ? TILE_DEPTH * SIZE + (SIZE == 8 ? 32 : 16)
                                       : LINES * SIZE + (SIZE == 2 ? 16 : 32);
  static constexpr int BYTES = (BY_LINE ? LINES : TILE_DEPTH) * PITCH;

  char* start;

  DEV Stored* at(int line, int depth) const {
    const int offset = BY_LINE ? line * PITCH + depth * SIZE : depth * PITCH + line * SIZE;
    return reinterpret_cast<Stored*>(start + offset);
  }

  // 16 lines of one instruction's depth. Register i holds lines 8 * (i % 2) and up, of the first
  // or (i >= 2) second half of the depth. A double is the whole depth, so there are two of those.
  DEV auto registers(int line, int depth) const {
    const int lane = threadIdx.x % 32;
    Array<Either<SIZE == 8, double, u32>, 4> values;
    if constexpr (SIZE == 8) {
      UNROLL for (int i = 0; i < 2; ++i) values[i] = *at(line + 8 * i + lane / 4, depth + lane % 4);
    } else if constexpr (BY_LINE) {
      const Stored* row = at(line + lane % 16, depth + lane / 16 * MMA_DEPTH / 2);
      load_matrices(shared_address(row), values.items);
    } else if constexpr (SIZE == 2) {
      const Stored* row = at(line + lane / 8 % 2 * 8, depth + lane / 16 * 8 + lane % 8);
      load_matrices(shared_address(row), values.items, true);
    } else {
      UNROLL for (int i = 0; i < 4; ++i) {
        const Stored* element = at(line + i % 2 * 8 + lane / 4, depth + i / 2 * 4 + lane % 4);
        values[i] = *reinterpret_cast<const u32*>(element);
      }
    }
    if constexpr (SIZE == 4) {
      UNROLL for (int i = 0; i < 4; ++i) values[i] = rounded_to_tf32(values[i]);
    }
    return values;
  }
};

using StagedA = Staged<TILE_ROWS, A_ALONG_DEPTH || A_WIDTH == 1>;
using StagedB = Staged<TILE_COLUMNS, B_ALONG_DEPTH || B_WIDTH == 1>;
constexpr int STAGE_BYTES = StagedA::BYTES + StagedB::BYTES;

template <int WIDTH, class Loader, class Tile>
DEV void copy_tile(const Loader& loader, Tile tile, Index begin, Index end) {
  if constexpr (WIDTH * SIZE >= 4) {
    loader.fetch(begin, end, [&](int, int line, int depth, const Stored* address, bool exists) {
      const u32 target = shared_address(tile.at(line, depth));
      const int bytes = exists ? WIDTH * SIZE : 0;  // the rest is filled with zeros
      if constexpr (WIDTH * SIZE == 16 && !INTERLEAVED) {  // those need the L1 cache for their taps
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(target), "l"(address), "r"(bytes) : "memory");
      } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     :: "r"(target), "l"(address), "n"(WIDTH * SIZE), "r"(bytes) : "memory");
      }
    });
  } else {
    // Too narrow for cp.async. All loads are issued before the first store waits for one.
    using Raw = Either<WIDTH * SIZE == 2, u16, u8>;
    Raw values[Loader::VECTORS];
    loader.fetch(begin, end, [&](int number, int, int, const Stored* address, bool exists) {
      values[number] = exists ? *reinterpret_cast<const Raw*>(address) : 0;
    });
    loader.each([&](int number, int line, int depth) {
      *reinterpret_cast<Raw*>(tile.at(line, depth)) = values[number];
    });
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT)
void kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char shared[];
  const Tile tile(p);
  const LoaderA a_loader(p.a, tile.batch, tile.row);
  const LoaderB b_loader(p.b, tile.batch, tile.column);
  const int steps = tile.steps();
  const int warp = threadIdx.x / 32;
  const int warp_row = warp % WARPS_DOWN * WARP_ROWS;
  const int warp_column = warp / WARPS_DOWN * WARP_COLUMNS;
  Sum sums[WARP_ROWS / 16][WARP_COLUMNS / 2] = {};
  BlockedSum<Sum, WARP_ROWS / 16, WARP_COLUMNS / 2> blocks;

  wait_for_earlier_kernels();
  // Step s is copied STAGES - 1 turns before it is multiplied.
  ROLLED for (int step = 1 - STAGES; step < steps; ++step) {
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
    __syncthreads();
    const int ahead = step + STAGES - 1;
    if (ahead < steps) {
      char* stage = shared + ahead % STAGES * STAGE_BYTES;
      const Index begin = tile.depth_begin + Index(ahead) * TILE_DEPTH;
      copy_tile<A_WIDTH>(a_loader, StagedA{stage}, begin, tile.depth_end);
      copy_tile<B_WIDTH>(b_loader, StagedB{stage + StagedA::BYTES}, begin, tile.depth_end);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (step < 0) continue;

    const StagedA a{shared + step % STAGES * STAGE_BYTES};
    const StagedB b{a.start + StagedA::BYTES};
    UNROLL for (int depth = 0; depth < TILE_DEPTH; depth += MMA_DEPTH) {
      decltype(b.registers(0, 0)) right[WARP_COLUMNS / 16];
      UNROLL for (int j = 0; j < WARP_COLUMNS / 16; ++j) {
        right[j] = b.registers(warp_column + 16 * j, depth);
      }
      UNROLL for (int i = 0; i < WARP_ROWS / 16; ++i) {
        const auto left = a.registers(warp_row + 16 * i, depth);
        UNROLL for (int j = 0; j < WARP_COLUMNS / 8; ++j) {
          multiply<Stored>(&sums[i][4 * j], left, right[j / 2], j % 2);
        }
      }
    }
    blocks.after_step(sums);
  }
  blocks.finish(sums);

  __syncthreads();  // the stages now serve the epilogue
  // The rows move up each turn, so the epilogue is compiled once and stays in registers.
  ROLLED for (int i = 0; i < WARP_ROWS / 16; ++i) {
    const MatrixRows rows{tile.rows_before, tile.row + warp_row + 16 * i, Index(p.a.line_count)};
    const Index column = tile.column + warp_column;
    const auto fetched = look_ahead<WARP_COLUMNS, true>(p, rows, column);
    finish_rows<WARP_COLUMNS>(p, rows, column, sums[0], fetched, shared + warp * STAGING_BYTES);
    UNROLL for (int below = 1; below < WARP_ROWS / 16; ++below) {
      UNROLL for (int j = 0; j < WARP_COLUMNS / 2; ++j) sums[below - 1][j] = sums[below][j];
    }
  }
}
