// Counts for short chains, by comparing every quadruple: one pair of rows in each lane.
#pragma once

#include "ops/chain/lines.h"
#include "ops/penalty/triangle.h"

namespace cmtp2 {

template <class T>
class PairwiseCounter {
 public:
  static constexpr int W = kLanes<T>;

  static double estimate_cycles(double row_count, double column_count) {
    return row_count * (row_count - 1) / 2 / W *
           (0.42 * column_count * column_count + 3 * column_count + 10);
  }

  PairwiseCounter(const ChainBatch& batch, int64_t max_interleaved_count)
      : batch_(batch),
        lines_(batch, true, max_interleaved_count),
        group_starts_(lines_.pitch()),
        sums_(lines_.pitch()),
        triangle_(batch.column_count) {}

  const ChainLines<T>& lines() const { return lines_; }

  // Writes each chain's sum of violations. Interleaving chains fills the lanes for any row count.
  void count(int64_t first_chain, int64_t interleaved_count, double* violations) {
    if (lines_.read(first_chain, interleaved_count))
      interleave_group_starts(first_chain, interleaved_count);
    if (lines_.has_mask()) compare_all<true>(interleaved_count, batch_.column_count);
    else
      dispatch_column_count(batch_.column_count, [&](auto column_count) {
        compare_all<false>(interleaved_count, column_count);
      });
    if (lines_.has_counts()) sum_violations(interleaved_count, violations);
    else std::fill_n(violations, interleaved_count, 0);
  }

 private:
  // Local copies of the pointers, which stay in registers across the stores.
  struct View {
    const T* entries;
    Int<T>* counts;
    const Int<T>* group_starts;
    int64_t pitch;
  };

  void interleave_group_starts(int64_t first_chain, int64_t interleaved_count) {
    Int<T>* const group_starts = group_starts_.data();
    for (int64_t c = 0, row_count = batch_.row_count; c < interleaved_count; ++c) {
      const int32_t* const chain_group_starts = batch_.orders[first_chain + c].group_starts;
      for (int64_t i = 0; i < row_count; ++i)
        group_starts[i * interleaved_count + c] = chain_group_starts[i];
    }
    std::fill_n(group_starts + lines_.length(), W, -1);
  }

  template <bool HasMask>
  __attribute__((noinline)) void compare_all(int64_t interleaved_count, auto column_count) {
    const View view{lines_.entries(0), lines_.counts(0), group_starts_.data(), lines_.pitch()};
    const int64_t length = lines_.length();
    for (int64_t gap = interleaved_count; gap < length; gap += interleaved_count)
      for (int64_t low = 0; low + gap < length; low += W)
        compare<HasMask>(view, low, low + gap, column_count);
  }

  // With D the higher row minus the lower, thresholds k < l are violated by D[k] - D[l]. The higher
  // row is on the left of the inequality at k, and the lower row at l.
  template <bool HasMask>
  CMTP2_INLINE void compare(View view, int64_t low, int64_t high, int64_t column_count) {
    const int64_t pitch = view.pitch;
    const T* const entries = view.entries;
    Int<T>* const counts = view.counts;
    const auto is_compared =
        load(view.group_starts + high) > load(view.group_starts + low);  // not tied or padding
    const T mask_threshold = T(batch_.args.limits.mask_threshold);

    Vec<T> previous = splat(-kInfinity<T>);
    Vec<Int<T>> has_decrease{};
    triangle_.set_w(column_count, [&](int64_t l) CMTP2_LAMBDA {
      const Vec<T> lower = load(entries + l * pitch + low);
      const Vec<T> d = is_compared ? load(entries + l * pitch + high) - lower : 0;
      has_decrease |= ~(previous <= d);
      previous = d;
      return HasMask ? (lower <= mask_threshold ? kInfinity<T> : d) : d;
    });
    if (!to_bitmask(has_decrease)) return;
    if (!lines_.has_counts()) [[unlikely]]
      lines_.initialize_counts();

    triangle_.template count<false>(column_count, [&](int64_t k) CMTP2_LAMBDA {
      if (!HasMask) return triangle_.w(k);
      const T* const line = entries + k * pitch;
      return is_compared ? mask_to_neg_inf(load(line + high), mask_threshold) - load(line + low)
                         : 0;
    }, [=](int64_t k, auto lower_threshold_counts, auto upper_threshold_counts) CMTP2_LAMBDA {
      add_to(counts + k * pitch + high, lower_threshold_counts - upper_threshold_counts);
      add_to(counts + k * pitch + low, upper_threshold_counts - lower_threshold_counts);
    });
  }

  // Sums row by row, so that a chain's bits do not depend on interleaved_count.
  void sum_violations(int64_t interleaved_count, double* __restrict violations) const {
    const int64_t length = lines_.length(), pitch = lines_.pitch();
    const T* const entries = lines_.entries(0);
    const Int<T>* const counts = lines_.counts(0);
    for (int64_t first = 0; first < length; first += W) {
      ViolationSum<T> sum;
      for (int64_t i = first, end = lines_.get_line_count() * pitch; i < end; i += pitch)
        sum.add(load(counts + i), load(entries + i));
      sum.store_each_lane(&sums_[first]);
    }
    std::copy_n(sums_.data(), interleaved_count, violations);
    for (int64_t first = interleaved_count; first < length; first += interleaved_count)
      for (int64_t c = 0; c < interleaved_count; ++c) violations[c] += sums_[first + c];
  }

  const ChainBatch batch_;
  ChainLines<T> lines_;
  Buffer<Int<T>> group_starts_;
  Buffer<double> sums_;  // one for each index of a line
  Triangle<T> triangle_;
};

}  // namespace cmtp2
