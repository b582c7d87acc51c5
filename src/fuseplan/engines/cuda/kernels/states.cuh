// What the kernels that fold have in common. A generated State starts as the identity.

template <class State, int N> struct States : Array<State, N> {
  DEV void merge(const States& other) {
    UNROLL for (int i = 0; i < N; ++i) this->items[i].merge(other[i]);
  }
};

// The elements that a sweep's body takes at once.
template <class Spot> DEV constexpr int inner_of(const Spot*) { return Spot::INNER; }
