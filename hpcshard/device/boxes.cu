// One launch does a list of boxes. Each is the reduction of its terms; a copy has one term.
// Define AXES, VIEWS, BOXES and ONLY_WIDTH first, and for a reduction KIND and OP, and for a
// conversion also the SOURCE's kind.
// tables.py does that, and fills the Table.

struct View {
  char* at;
  i64 step[AXES];  // bytes; along the last axis, from one group of values to the next
};

// Which views of a reduction of narrow floats hold float32 totals instead.
enum { WIDE_TARGET = 1, WIDE_FIRST = 2, WIDE_OTHERS = 4 };
// With this flag, the steps of the view after the terms hold a value that comes before them.
enum { HAS_VALUE = 8 };

struct Box {
  u32 extent[AXES];  // the last is the length of a strip: a row's groups over the strips, rounded up
  u32 threads;       // their product
  u32 row;           // groups in a row
  u32 end_block;     // this box has the blocks from the previous box's end_block up to this one
  u8 view;           // the target's; those of the terms follow it
  u8 terms;          // with none, the steps of the next view are 16 bytes to fill the target with
  u8 width;          // bytes in a group, which a thread reads or writes at once
  u8 flags;          // with any, a thread does one value
};

struct Table {  // passed by value, so it needs no upload and has no lifetime; the limit is 4 KiB
  View views[VIEWS];
  Box boxes[BOXES];
  Float8Tables float8;
  u64 divisor;
  u64 subtracted;  // so many of each box's last terms
};

template <class T, int LANES>
struct alignas(sizeof(T) * LANES) Group {
  T lane[LANES];
};

// A build for one width needs fewer registers, which leaves room for more threads.
__device__ int width_of(const Box& box) { return ONLY_WIDTH ? ONLY_WIDTH : box.width; }

__device__ char* find(const View& view, const u32* index) {
  char* at = view.at;
  for (int axis = 0; axis < AXES; axis++) at += index[axis] * view.step[axis];
  return at;
}

template <class Kind, class Op, int WIDTH>
__device__ void combine(const Table& table, const Box& box, const u32* index) {
  enum { LANES = WIDTH / sizeof(typename Kind::Stored) };
  // Where alignment allows only narrow groups, a thread takes one from each of several strips.
  enum { STRIPS = WIDTH == 16 ? 1 : WIDTH == 8 ? 2 : 4 };
  typedef Group<typename Kind::Stored, LANES> Values;
  const u32 strip = box.extent[AXES - 1], left = box.row - index[AXES - 1];

  typename Kind::Wide total[STRIPS][LANES];
  for (u32 term = 1; term <= box.terms; term++) {
    const View& view = table.views[box.view + term];
    const char* at = find(view, index);
    Values groups[STRIPS] = {};
    for (u32 s = 0; s < STRIPS; s++)
      if (s * strip < left) groups[s] = *(const Values*)(at + s * strip * view.step[AXES - 1]);
    for (u32 s = 0; s < STRIPS; s++)
      for (int k = 0; k < LANES; k++) {
        typename Kind::Wide value = Kind::widen(groups[s].lane[k], table.float8);
        total[s][k] = term == 1 ? value : Op::of(total[s][k], value);
      }
  }
#ifdef KIND
  if (table.divisor != 1)
    for (u32 s = 0; s < STRIPS; s++)
      for (int k = 0; k < LANES; k++) total[s][k] = total[s][k] / table.divisor;
#else
  if (box.terms == 0)
    for (u32 s = 0; s < STRIPS; s++)
      for (int k = 0; k < LANES; k++) {
        const int byte = k * sizeof(typename Kind::Stored);
        total[s][k] = u64(table.views[box.view + 1].step[byte / 8]) >> byte % 8 * 8;
      }
#endif

  const View& target = table.views[box.view];
  char* at = find(target, index);
  for (u32 s = 0; s < STRIPS; s++) {
    Values group;
    for (int k = 0; k < LANES; k++) group.lane[k] = Kind::narrow(total[s][k], table.float8);
    if (s * strip < left) *(Values*)(at + s * strip * target.step[AXES - 1]) = group;
  }
}

#ifdef KIND

// The rarer work: totals that stay wide, as in a tree; differences; and conversions.
template <class Kind, class Op>
__device__ void combine_one_value(const Table& table, const Box& box, const u32* index) {
  typedef typename Kind::Stored Stored;
  typedef typename Kind::Wide Wide;
  Wide total;
  const bool has_value = box.flags & HAS_VALUE;
  if (has_value) memcpy(&total, table.views[box.view + box.terms + 1].step, sizeof total);
  for (u32 term = 1; term <= box.terms; term++) {
    const char* at = find(table.views[box.view + term], index);
#ifdef SOURCE
    const Wide value =
        Conversion<Kind>::of(SOURCE::widen(*(const SOURCE::Stored*)at, table.float8));
#else
    const bool is_wide = box.flags & (term == 1 ? WIDE_FIRST : WIDE_OTHERS);
    const Wide value = is_wide ? *(const Wide*)at : Kind::widen(*(const Stored*)at, table.float8);
#endif
    if (term + table.subtracted > box.terms)
      total = Difference::of(total, value);
    else
      total = term == 1 && !has_value ? value : Op::of(total, value);
  }
  if (table.divisor != 1) total = total / table.divisor;
  char* at = find(table.views[box.view], index);
  if (box.flags & WIDE_TARGET)
    *(Wide*)at = total;
  else
    *(Stored*)at = Kind::narrow(total, table.float8);
}

template <int WIDTH>
__device__ void do_box(const Table& table, const Box& box, const u32* index) {
  if constexpr (WIDTH > sizeof(KIND::Stored))
    if (width_of(box) < WIDTH) return do_box<WIDTH / 2>(table, box, index);
  if (WIDTH == sizeof(KIND::Stored) && box.flags)
    combine_one_value<KIND, OP>(table, box, index);
  else
    combine<KIND, OP, WIDTH>(table, box, index);
}

#else

template <int WIDTH>
__device__ void do_box(const Table& table, const Box& box, const u32* index) {
  if constexpr (WIDTH >= 4) {
    if (width_of(box) < WIDTH) return do_box<WIDTH / 2>(table, box, index);
    combine<Plain<u32>, Sum, WIDTH>(table, box, index);
  } else if (width_of(box) == 2) {
    combine<Plain<u16>, Sum, 2>(table, box, index);
  } else {
    combine<Plain<u8>, Sum, 1>(table, box, index);
  }
}

#endif

extern "C" __global__ void boxes(const __grid_constant__ Table table) {
  u32 number = 0, first_block = 0;
  while (blockIdx.x >= table.boxes[number].end_block) first_block = table.boxes[number++].end_block;
  const Box& box = table.boxes[number];
  u32 rest = (blockIdx.x - first_block) * THREADS + threadIdx.x, index[AXES] = {};
  if (rest >= box.threads) return;
#pragma unroll
  for (int axis = AXES - 1; axis >= 0; axis--) {
    const u32 outer = rest < box.extent[axis] ? 0 : rest / box.extent[axis];  // dividing is slow
    index[axis] = rest - outer * box.extent[axis];
    rest = outer;
  }
  do_box<16>(table, box, index);
}
