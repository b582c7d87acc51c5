// Thread block clusters, from Hopper on: they run together and read each other's shared memory.

// The same place in the shared memory of another block of this cluster.
DEV u32 address_in_block(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

template <class T> DEV T& in_block(T& own, int rank) {
#if __CUDA_ARCH__ >= 900
  return *static_cast<T*>(__cluster_map_shared_rank(&own, rank));
#else
  return own;
#endif
}

// What a thread did before it arrived is visible to those that have waited. The barrier does not
// wait for threads that have exited. A block must not exit while another may read it.
DEV void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
DEV void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
