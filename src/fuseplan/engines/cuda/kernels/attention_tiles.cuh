// How attention's kernels share out the scores.
//
// A tile is OWN rows of the results. Those are queries, or BY_KEYS they are keys. It streams the
// other side past them, STEP positions at a time, and skips the steps that the masks leave empty.
// With FOLDS, the heads of a group are neighbouring rows of a tile, and read their keys together.

enum Ends { WHOLE, LENGTHS, OFFSETS };

constexpr int OWN_ENDS = BY_KEYS ? KEY_ENDS : QUERY_ENDS;
constexpr int STREAMED_ENDS = BY_KEYS ? QUERY_ENDS : KEY_ENDS;

template <class X> DEV auto element(const X& x, Index sequence, Index head = 0, Index place = 0) {
  return read_one(x.base + x.offset(Array<Index, 3>{sequence, head, place}));
}

// Whatever a length or a page is, it stays within its array. Another kernel reports it.
template <class T> DEV int clamped(T value, int low, int high) {
  return math::min<T>(math::max<T>(value, low), high);
}

// A sequence's positions.
struct Stretch {
  int begin, end;

  template <int ENDS, class X> static DEV Stretch of(const X& ends, int sequence, int length) {
    if constexpr (ENDS == WHOLE) return {0, length};
    const int begin = ENDS == OFFSETS ? clamped(element(ends, sequence), 0, length) : 0;
    return {begin, clamped(element(ends, sequence + (ENDS == OFFSETS)), begin, length)};
  }

  DEV bool has(int position) const { return (position >= begin) & (position < end); }
};

struct Row {
  int head, position;
};

struct WorkTile {
  int sequence, head, slot, split;
  int first, last;  // the positions that the sequence's tiles write, zeros included
  int top;          // the first row, from `first`
  Stretch own, streamed;
  int low, high;  // a streamed position may be so far past an own one

  // Packed sequences lie along the slots, and each has one to spare for where it ends.
  DEV WorkTile(const Params& p, int sequence_, int head_, int slot_, int split_)
      : sequence(sequence_), head(head_), slot(slot_), split(split_) {
    const int length = BY_KEYS ? p.keys : p.queries, sequences = p.sequences;
    const auto start = [&](int number) {
      if constexpr (BY_KEYS) return number ? clamped(element(p.key_ends, number), 0, length) : 0;
      else return number ? clamped(element(p.query_ends, number), 0, length) : 0;
    };
    const auto first_slot = [&](int number) { return start(number) * fold(p) / OWN + number; };
    first = 0, last = length, top = slot * OWN;
    if constexpr (OWN_ENDS == OFFSETS) {
      sequence = 0;
      ROLLED for (int leap = 1 << 31 - __clz(sequences); leap > 0; leap /= 2) {
        if (sequence + leap < sequences && first_slot(sequence + leap) <= slot) sequence += leap;
      }
      first = start(sequence), top = (slot - first_slot(sequence)) * OWN;
      last = sequence + 1 < sequences ? start(sequence + 1) : length;
    }
    const Stretch q = Stretch::of<QUERY_ENDS>(p.query_ends, sequence, p.queries);
    const Stretch k = Stretch::of<KEY_ENDS>(p.key_ends, sequence, p.keys);
    const int diagonal = p.is_bottom_right ? k.end - q.end : k.begin - q.begin;
    own = BY_KEYS ? k : q, streamed = BY_KEYS ? q : k;
    low = BY_KEYS ? -diagonal - int(p.right) : diagonal - int(p.left);
    high = BY_KEYS ? int(p.left) - diagonal : diagonal + int(p.right);
  }

  // A swizzle group's heads are finished together, so that what they stream stays in the L2 cache.
  // Within it, the tiles that a causal mask leaves longest come first.
  static DEV WorkTile numbered(const Params& p, Index flat) {
    const int split = p.splits.divmod(flat);
    const u32 place = p.group_tiles.divmod(flat);
    Index head = flat * Index(p.swizzle_group);
    const u32 height = math::min(Index(p.swizzle_group), Index(p.all_heads) - head);
    head += place % height;
    const int own_head = p.own_heads.divmod(head), slot = place / height;
    return WorkTile(p, head, own_head, BY_KEYS ? slot : int(p.slots) - 1 - slot, split);
  }

  static DEV int fold(const Params& p) { return FOLDS ? int(p.group.divisor) : 1; }

  DEV Row row(const Params& p, int i) const {
    Index position = top + i;
    const int member = FOLDS ? p.group.divmod(position) : 0;
    return {head * fold(p) + member, first + int(position)};
  }

  // The upper or the lower of a thread's two, among the 16 from `warp_top` on.
  DEV Row thread_row(const Params& p, int warp_top, int half) const {
    return row(p, warp_top + threadIdx.x % 32 / 4 + 8 * half);
  }

  // In the results, which have the splits one after another.
  DEV Index batch(const Params& p) const {
    return OWN_ENDS == OFFSETS ? split : split * Index(p.sequences) + sequence;
  }
};

// A step's kind tells whether the mask keeps any of its scores, and whether it drops any. With
// HAS_BITS, a step that does both also has a bit for each score, in a word for each thread.
enum Kind { KEEPS = 1, DROPS = 2 };

// Goes through a tile's steps. BY_KEYS, it does so for each head of the group.
struct Steps {
  int begin, end, number, member = 0;
  u32 keeping, dropping = ~0u;  // the kinds of the 32 steps around this one

  // Those within the band.
  static DEV Stretch range(const Params& p, const WorkTile& tile) {
    const int top = math::max(tile.row(p, 0).position, tile.own.begin);
    const int bottom = math::min(tile.row(p, OWN - 1).position + 1, tile.own.end);
    const int from = math::max(top + tile.low, tile.streamed.begin) - tile.streamed.begin;
    const int to = math::min(bottom + tile.high, tile.streamed.end) - tile.streamed.begin;
    if (top >= bottom || from >= to) return {0, 0};
    return {int(u32(from) / STEP), int(u32(to + STEP - 1) / STEP)};
  }

  DEV Steps(const Params& p, const WorkTile& tile) {
    const Stretch all = range(p, tile);
    const int share = p.splits.divide(all.end - all.begin + int(p.splits.divisor) - 1);
    number = begin = all.begin + tile.split * share;
    end = math::min(begin + share, all.end);
    settle(p, tile);
  }

  DEV bool exists() const { return number < end; }
  DEV int first(const WorkTile& tile) const { return tile.streamed.begin + number * STEP; }

  DEV bool is_masked() const { return HAS_KEEPS && dropping >> number % 32 & 1; }

  // Among all that were inspected.
  DEV Index place(const Params& p, const WorkTile& tile) const {
    const int head = BY_KEYS ? streamed_head(p, tile) : tile.head;
    const Index row = tile.sequence * Index(p.mask_steps[0]) + head * Index(p.mask_steps[1]);
    return row + tile.slot * Index(p.mask_steps[2]) + number;
  }

  DEV int streamed_head(const Params& p, const WorkTile& tile) const {
    if (BY_KEYS) return tile.head * int(p.group.divisor) + member;
    return FOLDS ? tile.head : p.group.divide(tile.head);
  }

  DEV void advance(const Params& p, const WorkTile& tile) {
    ++number;
    settle(p, tile);
  }

  // A whole warp calls this.
  DEV void read_kinds(const Params& p, const WorkTile& tile) {
    const int ahead = int(threadIdx.x % 32) - number % 32;
    const int kind = ahead >= 0 && number + ahead < end ? p.step_kinds[place(p, tile) + ahead] : 0;
    keeping = __ballot_sync(~0u, kind & KEEPS), dropping = __ballot_sync(~0u, kind & DROPS);
  }

  DEV void settle(const Params& p, const WorkTile& tile) {
    ROLLED while (true) {
      ROLLED while (HAS_KEEPS && p.mask_steps[2] && exists()) {
        if (number == begin || number % 32 == 0) read_kinds(p, tile);
        const u32 ahead = keeping >> number % 32;
        number += ahead ? __ffs(ahead) - 1 : 32 - number % 32;
        if (ahead) break;
      }
      if (!BY_KEYS || exists() || ++member >= int(p.group.divisor)) return;
      number = begin;
    }
  }
};

// Where a thread's i-th score of a step lies, as tensor cores leave them.
DEV int half_of(int i) { return i / 2 % 2; }            // whether in its lower row
DEV int column_of(int i) { return i / 4 * 8 + i % 2; }  // from its first

// Two scores that are neighbours along an axis: the site of a formula. They lie `column` past `at`.
// That is a constant, so a thread's scores share the rest of their index arithmetic.
template <int AXIS> struct ScorePair {
  static constexpr int COUNT = 2;

  const Params& p;
  Array<Index, 4> at;
  int column;
  u32 staged;  // their two elements of the STAGED operand

  // A place past the end repeats the last, unless it is only counted.
  template <class X> DEV Array<typename X::Value, 2> load(const X& x) const {
    using T = typename X::Stored;
    const auto offset = [&](int shift, int margin) {
      Array<Index, 4> own = at;
      own[AXIS] += column + shift;
      own[2] = math::min(own[2], Index(p.queries) - 1);
      own[3] = math::min(own[3], Index(p.keys) - margin);
      return x.offset(own);
    };
    if constexpr (is_same<T, position>) {
      const Index first = read_one(x.base + x.offset(at));
      return {first + column * x.step(AXIS), first + (column + 1) * x.step(AXIS)};
    } else if constexpr (X::MODE == STAGED) {
      return {unpack<T>(staged, 0), unpack<T>(staged, 1)};
    } else if constexpr (X::MODE == CONTIGUOUS && AXIS == 3) {
      return read<2>(x, offset(0, 2), AXIS);
    } else {
      return {read_one(x.base + offset(0, 1)), read_one(x.base + offset(1, 1))};
    }
  }
};

// Where an own row meets a streamed position. Only BY_KEYS does `head` count.
DEV Array<Index, 4> score_place(const WorkTile& tile, Row own, int head, int other) {
  if constexpr (BY_KEYS) return {tile.sequence, head, other, own.position};
  else return {tile.sequence, own.head, own.position, other};
}

// That of a thread's values i and i + 1, in the step from `first` on.
DEV auto score_pair(const Params& p, const WorkTile& tile, Row own, int head, int first, int i,
                    u32 staged = 0) {
  const auto at = score_place(tile, own, head, first + threadIdx.x % 4 * 2);
  return ScorePair<BY_KEYS ? 2 : 3>{p, at, column_of(i), staged};
}
