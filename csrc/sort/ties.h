// Tie handling. Indices with equal `a` form a group, and are not compared with each other.
#pragma once

#include <vector>

#include "sort/argsort.h"

namespace cmtp2 {

// Writes, for each index, the first index with the same value. Returns whether there are ties.
template <class ValueAt>
CMTP2_INLINE bool find_group_starts(int32_t n, ValueAt&& sorted_value, int32_t* group_starts) {
  bool has_ties = false;
  for (int32_t i = 0, start = 0; i < n; ++i) {
    group_starts[i] = start =
        std::max(start, i * (i > 0 && sorted_value(i) != sorted_value(i - 1)));
    has_ties |= start != i;
  }
  return has_ties;
}

// Converts the sort order of a line to count deltas. With few ties, it subtracts each tied pair
// from the deltas without ties. With many, it takes one slower pass.
class TieGroups {
 public:
  // Consecutive indices with equal group_starts are tied. Null means that there are no ties.
  void reset(const int32_t* group_starts, int32_t n) {
    groups_.clear();
    tied_pairs_.clear();
    has_many_ties_ = false;
    if (!group_starts) return;
    int32_t* const group_indices = group_indices_.reserve(n);
    int64_t pair_count = 0;
    for (int32_t i = 0; i < n; ++i) {
      if (i == 0 || group_starts[i] != group_starts[i - 1]) groups_.push_back({i, i});
      groups_.back().last = i;
      group_indices[i] = int32_t(groups_.size() - 1);
      pair_count += i - groups_.back().first;
    }
    has_many_ties_ = pair_count > n / 4;
    if (has_many_ties_) return;
    for (const Span& group : groups_)
      for (int32_t last = group.first + 1; last <= group.last; ++last)
        for (int32_t first = group.first; first < last; ++first)
          tied_pairs_.push_back({first, last});
  }

  bool has_many_ties() const { return has_many_ties_; }

  // Sorts e within each group, so that no tied pair is violated. Does nothing if has_many_ties().
  template <class T>
  void sort_within_groups(T* e) const {
    for (const auto [first, last] : tied_pairs_)
      if (e[last] < e[first]) std::swap(e[first], e[last]);
  }

  // count_deltas[i] is the number of violated pairs with i as the later index, minus the number
  // with i as the earlier.
  template <class T>
  void compute_count_deltas(const T* e, SortOrder order, int32_t n, int32_t* count_deltas) {
    if (has_many_ties_) return assign_group_ranks(order, n, count_deltas);
#pragma GCC unroll 8
    for (int64_t rank = 0; rank < n; ++rank)
      count_deltas[uint32_t(order[rank])] = order[rank] - rank;
    for (const auto [first, last] : tied_pairs_) {
      const bool is_counted = e[last] > e[first];
      count_deltas[last] -= is_counted;
      count_deltas[first] += is_counted;
    }
  }

 private:
  struct Span {
    int32_t first, last;
  };

  // Assigns each group's indices in descending order of e, so that its own pairs add nothing.
  // Working from both ends halves the dependency chain on a large group's counter.
  void assign_group_ranks(SortOrder order, int32_t n, int32_t* count_deltas) {
    unassigned_ = groups_;
    Span* const unassigned = unassigned_.data();
    const int32_t* const group_indices = group_indices_.data();
#pragma GCC unroll 4
    for (int64_t low = 0; low < n / 2; ++low) {
      const int64_t high = n - 1 - low;
      const uint32_t i = order[low], j = order[high];
      count_deltas[i] = int32_t(unassigned[group_indices[i]].first++ - low);
      count_deltas[j] = int32_t(unassigned[group_indices[j]].last-- - high);
    }
    if (n % 2) count_deltas[order[n / 2]] = unassigned[group_indices[order[n / 2]]].first - n / 2;
  }

  bool has_many_ties_ = false;
  std::vector<Span> groups_, unassigned_;
  std::vector<Span> tied_pairs_;  // empty if has_many_ties_
  Buffer<int32_t> group_indices_;
};

}  // namespace cmtp2
