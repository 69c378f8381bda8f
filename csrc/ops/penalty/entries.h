// Special entries of a log-CDF: masks, NaN, and values above max_log_prob.
#pragma once

#include <cmath>

#include "ops/interface.h"
#include "simd/vector.h"

namespace cmtp2 {

// A mask on the left of the inequality is log 0, so its quadruples hold. On the right it keeps its
// finite value.
template <class T>
CMTP2_INLINE Vec<T> mask_to_neg_inf(Vec<T> entries, T mask_threshold) {
  return entries <= mask_threshold ? -kInfinity<T> : entries;
}

// Accumulates whether any entry is a mask or out of range, while a loop reads the entries.
template <class T>
class EntryStatistics {
 public:
  explicit EntryStatistics(const Limits& limits)
      : mask_threshold_(T(limits.mask_threshold)), max_log_prob_(T(limits.max_log_prob)) {}

  CMTP2_INLINE void add(Vec<T> entries) {
    minimum_ = minimum(entries, minimum_);
    out_of_range_ = entries <= max_log_prob_ ? out_of_range_ : entries;
  }

  bool has_mask() const { return to_bitmask(minimum_ <= mask_threshold_); }
  // Whether any entry is NaN or above max_log_prob.
  bool has_out_of_range_entry() const { return to_bitmask(out_of_range_ != 0); }

 private:
  T mask_threshold_, max_log_prob_;
  Vec<T> minimum_{}, out_of_range_{};
};

// Returns whether an entry is NaN or +inf, which makes the penalty NaN. Throws InvalidInput for a
// finite entry above max_log_prob.
template <class T>
bool is_invalid_entry(T entry, const Limits& limits) {
  if (entry <= T(limits.max_log_prob)) return false;
  if (std::isfinite(entry)) throw InvalidInput{};
  return true;
}

template <class T>
bool has_invalid_entry(const T* entries, int64_t n, const Limits& limits) {
  EntryStatistics<T> statistics(limits);
  for_each_vector<T>(n, [&](int64_t i, int lane_count) CMTP2_LAMBDA {
    statistics.add(load_partial(entries + i, lane_count));
  });
  if (!statistics.has_out_of_range_entry()) return false;
  bool is_invalid = false;
  for (int64_t i = 0; i < n; ++i) is_invalid |= is_invalid_entry(entries[i], limits);
  return is_invalid;
}

}  // namespace cmtp2
