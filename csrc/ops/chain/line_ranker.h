// The sort identity, for one pair of lines x and y at a time.
//
// With E = x - y, indices i < j are violated by E[j] - E[i], where x[j] and y[i] are on the left of
// the inequality. The count delta of index i is the number of violated pairs in which it is the
// later index, minus the number in which it is the earlier. That is i minus its rank in a stable
// descending sort of E.
#pragma once

#include "ops/penalty/entries.h"
#include "ops/penalty/sums.h"
#include "sort/fenwick.h"
#include "sort/ties.h"

namespace cmtp2 {

template <class T>
class LineRanker {
 public:
  static constexpr int W = kLanes<T>;

  LineRanker(int64_t length, const Limits& limits)
      : length_(int32_t(length)),
        mask_threshold_(T(limits.mask_threshold)),
        differences_(length),
        count_deltas_(length) {
    std::fill_n(&count_deltas_[length], W, 0);
  }

  // Indices with equal group_starts are not compared. Null means that there are no ties.
  void start_chain(const int32_t* group_starts, bool has_mask) {
    group_starts_ = group_starts;
    has_mask_ = has_mask;
    ties_.reset(group_starts, length_);
  }

  // Returns null if no pair is violated.
  const int32_t* compute_count_deltas(const T* x, const T* y) {
    if (is_nonincreasing(x, y)) return nullptr;
    if (has_mask_) {
      rank_with_masks(x, y);
    } else {
      T* const e = differences_.data();
      for (int64_t i = 0, n = length_; i < n; i += W) store(e + i, load(x + i) - load(y + i));
      rank_differences(length_, ties_);
    }
    return count_deltas_.data();
  }

  bool supports_key_only_sort() const { return !has_mask_ && !ties_.has_many_ties(); }

  // Returns the sum of count delta * E, which is the sum of i * (E - sorted E), so the sort needs
  // no indices. Requires supports_key_only_sort().
  double sum_violations(const float* x, const float* y) {
    if (is_nonincreasing(x, y)) return 0;
    float* const negated = differences_.data();
    for (int64_t i = 0, n = length_; i < n; i += W) store(negated + i, load(y + i) - load(x + i));
    ties_.sort_within_groups(negated);
    const int32_t* const sorted =
        key_sorter_.sort(length_, [=](int64_t i, int32_t* destination) CMTP2_LAMBDA {
      store(destination, to_ordered_bits((Vec<int32_t>)load(negated + i)));
    });
    ViolationSum<float> sorted_sum, unsorted_sum;
    for (int32_t i = 0; i < length_; i += W) {
      const Vec<int32_t> index = iota<int32_t>() + i, weight = index < length_ ? index : 0;
      sorted_sum.add(weight, (Vec<float>)to_ordered_bits(load(sorted + i)));
      unsorted_sum.add(weight, load(negated + i));
    }
    return sorted_sum.total() - unsorted_sum.total();
  }

 private:
  bool is_nonincreasing(const T* x, const T* y) const {
    for (int64_t i = 0; i < length_; i += W) {
      const auto is_ordered = load(x + i) - load(y + i) >= load(x + i + 1) - load(y + i + 1);
      if (to_bitmask(~is_ordered)) return false;
    }
    return true;
  }

  void rank_differences(int32_t n, TieGroups& ties) {
    ties.compute_count_deltas(differences_.data(), argsort_(differences_.data(), n), n,
                              count_deltas_.data());
  }

  // An index with x masked is never the later of a violated pair, and one with y masked never the
  // earlier. Reading masks as -inf does that, by moving their E to the ends of the order. The other
  // counts are unchanged if the unmasked E of those indices lie beyond all the others, as is usual.
  void rank_with_masks(const T* x, const T* y) {
    constexpr T kInf = kInfinity<T>;
    Vec<T> min_finite = splat(kInf), max_finite = -min_finite, min_at_pos_inf = min_finite,
           max_at_neg_inf = max_finite;
    Vec<Int<T>> is_both_masked{};
    for (int64_t i = 0; i < length_; i += W) {
      const Vec<T> unmasked = load(x + i) - load(y + i);
      const Vec<T> e = mask_to_neg_inf(load(x + i), mask_threshold_) -
                       mask_to_neg_inf(load(y + i), mask_threshold_);
      store(&differences_[i], e);
      is_both_masked |= e != e;
      const auto is_finite = e - e == 0;
      min_finite = is_finite ? minimum(min_finite, unmasked) : min_finite;
      max_finite = is_finite ? maximum(max_finite, unmasked) : max_finite;
      min_at_pos_inf = e == kInf ? minimum(min_at_pos_inf, unmasked) : min_at_pos_inf;
      max_at_neg_inf = e == -kInf ? maximum(max_at_neg_inf, unmasked) : max_at_neg_inf;
    }
    const auto reduce_min = [](Vec<T> v) { return reduce_lanes(v, minimum<Vec<T>>); };
    const auto reduce_max = [](Vec<T> v) { return reduce_lanes(v, maximum<Vec<T>>); };
    if (reduce_max(max_at_neg_inf) >= reduce_min(min_finite) ||
        reduce_min(min_at_pos_inf) <= reduce_max(max_finite))
      count_each_side(x, y);
    else if (to_bitmask(is_both_masked)) rank_without_nan();
    else rank_differences(length_, ties_);
  }

  // An index with both x and y masked has a NaN difference and no violation, so it is left out.
  void rank_without_nan() {
    int32_t* const compact_indices = compact_indices_.reserve(length_);
    int32_t* const compact_group_starts = compact_group_starts_.reserve(length_);
    int32_t n = 0;
    for (int32_t i = 0; i < length_; ++i) {
      compact_indices[n] = i;
      differences_[n] = differences_[i];
      n += !std::isnan(differences_[i]);
    }
    if (group_starts_)
      for (int32_t i = 0; i < n; ++i) compact_group_starts[i] = group_starts_[compact_indices[i]];
    compact_ties_.reset(group_starts_ ? compact_group_starts : nullptr, n);
    rank_differences(n, compact_ties_);
    for (int32_t i = length_ - 1; i >= 0; --i)
      count_deltas_[i] = n > 0 && compact_indices[n - 1] == i ? count_deltas_[--n] : 0;
  }

  // A rank gives only the difference of an index's two counts. This computes each count separately.
  void count_each_side(const T* x, const T* y) {
    const int32_t n = length_;
    for (int32_t i = 0; i < n; ++i)
      differences_[i] = std::max(x[i], y[i]) > mask_threshold_ ? x[i] - y[i] : 0;
    const SortOrder order = argsort_(differences_.data(), n);
    const auto get_group_start = [&](int32_t i) { return group_starts_ ? group_starts_[i] : i; };
    FenwickTree later(n), earlier(n);
    for (int32_t rank = 0; rank < n; ++rank) {
      const int32_t i = order[rank];
      count_deltas_[i] = y[i] > mask_threshold_ ? -later.count_above(get_group_start(i)) : 0;
      if (x[i] > mask_threshold_) later.add(get_group_start(i));
    }
    for (int32_t rank = n - 1; rank >= 0; --rank) {
      const int32_t i = order[rank];
      if (x[i] > mask_threshold_) count_deltas_[i] += earlier.count_below(get_group_start(i));
      if (y[i] > mask_threshold_) earlier.add(get_group_start(i));
    }
  }

  const int32_t length_;
  const T mask_threshold_;
  Buffer<T> differences_;
  Buffer<int32_t> count_deltas_, compact_indices_, compact_group_starts_;
  const int32_t* group_starts_ = nullptr;
  bool has_mask_ = false;
  TieGroups ties_, compact_ties_;
  Argsort<T> argsort_;
  WordSorter<int32_t> key_sorter_;
};

}  // namespace cmtp2
