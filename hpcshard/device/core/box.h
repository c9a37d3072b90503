// One box operation, bound to strides: a copy, a fill or a reduction.
#pragma once

#include <vector>

#include "reducing.h"

// Where the elements of one operand lie.
struct View {
  int base;    // which of a run's addresses the offset is added to
  i64 offset;  // bytes, as are the steps
  int itemsize, swapped_word;
  std::vector<i64> steps;
};

class Box {
 public:
  std::vector<i64> extents;
  std::vector<View> views;           // the target, then the source or the terms
  const Reducer* reducer = nullptr;  // without one, the source is copied
  bool streams = false;

  // A copy of one run of bytes, from one base and offset to another.
  static Box of_bytes(i64 bytes, int to, i64 to_offset, int from, i64 from_offset) {
    Box box;
    box.extents = {1, 1}, box.run_ = bytes;
    box.views.reserve(2);
    box.views.push_back({to, to_offset, 1, 0, {1, 1}});
    box.views.push_back({from, from_offset, 1, 0, {1, 1}});
    return box;
  }

  // Orders and joins the axes for the fewest and longest runs. The last two make up a Plane.
  void simplify() {
    std::vector<int> order;
    for (int axis = extents.size(); axis--;)
      if (extents[axis] > 1) order.push_back(axis);
    const auto target_step = [&](int axis) { return std::abs(views[0].steps[axis]); };
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return target_step(a) < target_step(b); });
    std::vector<int> kept;  // from the innermost outwards
    for (int axis : order)
      if (!kept.empty() && continues(axis, kept.back()))
        extents[kept.back()] *= extents[axis];
      else
        kept.push_back(axis);

    run_ = views[0].itemsize;
    if (!reducer && !kept.empty() && step(0, kept[0]) == run_ && step(1, kept[0]) == run_) {
      run_ *= extents[kept[0]];
      kept.erase(kept.begin());
    }
    if (!reducer && run_ < 64) move_sources_densest_axis_second(kept);
    kept.resize(std::max<size_t>(kept.size(), 2), -1);
    extents = picked(extents, kept, 1);
    for (View& view : views) view.steps = picked(view.steps, kept, kept[0] < 0 ? view.itemsize : 0);
  }

  void run(char* const* bases) const {
    const int axes = extents.size();
    if (!reducer && is_onto_itself(bases)) return;
    i64 index[MOST_AXES];
    const int first_outer = reducer ? 1 : 2;
    std::fill(index, index + axes, 0);
    const auto start_of = [&](const View& view) {
      char* at = bases[view.base] + view.offset;
      for (int axis = first_outer; axis < axes; axis++) at += index[axis] * view.steps[axis];
      return at;
    };
    const auto row_of = [&](int operand) {
      const View& view = views[operand];
      return Row{start_of(view), view.steps[0], view.itemsize, view.swapped_word};
    };
    for (int axis = first_outer;; axis = first_outer) {
      if (reducer)
        reducer->reduce(row_of, views.size() - 1, extents[0], streams);
      else
        copy(start_of(views[0]), start_of(views[1]));
      while (axis < axes && ++index[axis] == extents[axis]) index[axis++] = 0;
      if (axis == axes) return;
    }
  }

 private:
  enum { MOST_AXES = 64 };  // longer than 1, since a box has fewer than 2^63 elements
  i64 run_ = 0;             // the bytes that a copy moves in one piece
  bool transposes_ = false;

  i64 step(int operand, int axis) const { return views[operand].steps[axis]; }

  bool continues(int outer, int inner) const {
    return std::all_of(views.begin(), views.end(), [&](const View& view) {
      return view.steps[outer] == view.steps[inner] * extents[inner];
    });
  }

  void move_sources_densest_axis_second(std::vector<int>& axes) {
    const auto distance = [&](int axis) { return u64(std::abs(step(1, axis))) - 1; };  // 0 is last
    const auto densest = std::min_element(axes.begin(), axes.end(),
                                          [&](int a, int b) { return distance(a) < distance(b); });
    transposes_ = densest != axes.begin() && step(1, axes[0]);
    if (transposes_) std::rotate(axes.begin() + 1, densest, densest + 1);
  }

  static std::vector<i64> picked(const std::vector<i64>& all, const std::vector<int>& axes,
                                 i64 missing) {
    std::vector<i64> values;
    values.reserve(axes.size());
    for (int axis : axes) values.push_back(axis < 0 ? missing : all[axis]);
    return values;
  }

  // As for the interior of a halo that is exchanged in place.
  bool is_onto_itself(char* const* bases) const {
    const View &to = views[0], &from = views[1];
    return bases[to.base] + to.offset == bases[from.base] + from.offset && to.steps == from.steps &&
           to.swapped_word == from.swapped_word;
  }

  void copy(char* to, const char* from) const {
    const Plane plane = {extents[1], extents[0], run_,      step(0, 1),
                         step(0, 0), step(1, 1), step(1, 0)};
    if (const int word = views[0].swapped_word ^ views[1].swapped_word)
      swap_plane(to, from, plane, word);
    else if (transposes_)
      transpose_plane(to, from, plane);
    else
      copy_plane(to, from, plane, streams);
  }
};
