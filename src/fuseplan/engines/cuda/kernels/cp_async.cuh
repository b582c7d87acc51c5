// Copies from global to shared memory that run in the background, from Ampere on.

// Copies 4, 8 or 16 bytes, with zeros for a source that does not exist or past its `length`.
template <int BYTES, bool THROUGH_L1 = false>
DEV void cp_async(void* target, const void* source, bool exists, int length = BYTES) {
  const u32 address = shared_address(target);
  const int bytes = exists ? length : 0;
  if constexpr (BYTES == 16 && !THROUGH_L1) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address), "l"(source), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(address), "l"(source), "n"(BYTES), "r"(bytes) : "memory");
  }
}

DEV void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most this many of the thread's committed groups are still on their way.
template <int PENDING> DEV void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}
