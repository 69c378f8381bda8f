// The four-row primitive: counts for a pair of rows with its meet and join, one pair in each
// lane, on a grid with any number of axes.
#pragma once

#include "ops/penalty/entries.h"
#include "ops/penalty/triangle.h"
#include "runtime/strided.h"

namespace cmtp2 {

enum Corner { kFirst, kSecond, kMeet, kJoin, kCornerCount };

template <class T>
class PairBlock {
 public:
  static constexpr int W = kLanes<T>;
  using Counts = Vec<Int<T>>;

  static double estimate_cycles(double point_count) {
    return point_count * point_count + 24 * point_count;
  }

  PairBlock(const Shape& grid_shape, const Limits& limits)
      : limits_(limits),
        point_count_(count_points(grid_shape)),
        column_count_(grid_shape.back()),
        leading_axis_count_(int64_t(grid_shape.size()) - 1),
        pitch_(point_count_ | 1),
        entries_(kCornerCount * pitch_),
        counts_(kCornerCount * pitch_),
        packed_(W * point_count_),
        triangle_(column_count_) {
    for (int64_t start = 0; start < point_count_; start += column_count_)
      for (int64_t axis = leading_axis_count_ - 1, stride = column_count_; axis >= 0;
           stride *= grid_shape[axis--])
        coordinates_.push_back(start / stride % grid_shape[axis] * stride);
  }

  const Vec<T>* entries(int corner) const { return &entries_[corner * pitch_]; }
  const Counts* counts(int corner) const { return &counts_[corner * pitch_]; }

  // Reads the rows that start at `offsets`. Lanes from lane_count on repeat the first row, and
  // their counts must be ignored.
  EntryStatistics<T> read(int corner, const StridedView& view, int64_t* offsets, int lane_count) {
    std::fill(offsets + lane_count, offsets + W, offsets[0]);
    Vec<T>* const destination = &entries_[corner * pitch_];
    EntryStatistics<T> statistics(limits_);
    read_lanes<T>(view, offsets, point_count_, [&](int64_t k, Vec<T> column) CMTP2_LAMBDA {
      statistics.add(destination[k] = column);
    });
    return statistics;
  }

  // In a chain the first row is the meet and the second the join, and only those two are read.
  template <bool IsChain>
  void count() {
    constexpr int meet_row = IsChain ? kFirst : kMeet, join_row = IsChain ? kSecond : kJoin;
    // The first triangle sets every count, so none is zeroed.
    if (!IsChain && leading_axis_count_ == 0) {
      count_triangle<true, true>(kFirst * pitch_, kSecond * pitch_, kMeet * pitch_, kJoin * pitch_);
      return count_triangle<false>(kSecond * pitch_, kFirst * pitch_, kMeet * pitch_,
                                   kJoin * pitch_);
    }
    std::fill_n(counts_.data(), (join_row + 1) * pitch_, Counts{});
    // Each two positions p, q on the leading axes make two triangles along the last axis.
    const int64_t position_count = point_count_ / column_count_;
    for (int64_t p = 0; p < position_count; ++p)
      for (int64_t q = 0; q < position_count; ++q) {
        int64_t meet_offset = 0;
        for (int64_t axis = 0; axis < leading_axis_count_; ++axis)
          meet_offset += std::min(coordinates_[p * leading_axis_count_ + axis],
                                  coordinates_[q * leading_axis_count_ + axis]);
        const int64_t first = kFirst * pitch_ + p * column_count_;
        const int64_t second = kSecond * pitch_ + q * column_count_;
        const int64_t meet = meet_row * pitch_ + meet_offset;
        const int64_t join = join_row * pitch_ + (p + q) * column_count_ - meet_offset;
        // If first == meet, both sides of the inequality are equal.
        if (first != meet) count_triangle<true>(first, second, meet, join);
        count_triangle<false>(second, first, meet, join);
      }
  }

  // Returns one corner's counts as [W, point_count], valid until the next call.
  const Int<T>* pack_counts(int corner) {
    const Counts* const source = counts(corner);
    Int<T>* const destination = packed_.data();
    const int64_t point_count = point_count_;
    lanes_to_rows<Int<T>>(point_count, [=](int64_t k) CMTP2_LAMBDA { return source[k]; },
                          [=](int r, int64_t k, int, Counts row)
                              CMTP2_LAMBDA { store(destination + r * point_count + k, row); });
    return destination;
  }

  // Adds the counts of one corner's first lane_count lanes to the rows that start at `offsets`.
  void add_counts(int corner, Int<T>* destination, const int64_t* offsets, int lane_count) const {
    lanes_to_rows<Int<T>>(point_count_, [source = counts(corner)](int64_t k) CMTP2_LAMBDA {
      return source[k];
    }, [=](int r, int64_t k, int n, Counts row) CMTP2_LAMBDA {
      if (r >= lane_count) return;
      Int<T>* const target = destination + offsets[r] + k;
      if (n == W) add_to(target, row);
      else
        for (int i = 0; i < n; ++i) target[i] += row[i];
    });
  }

 private:
  // Thresholds k before l are violated by (low - meet)[k] - (join - high)[l].
  template <bool WithDiagonal, bool Overwrite = false>
  CMTP2_INLINE void count_triangle(int64_t low, int64_t high, int64_t meet, int64_t join) {
    const Vec<T>* const entries = entries_.data();
    Counts* const counts = counts_.data();
    const auto load_left_side =
        [=, mask_threshold = T(limits_.mask_threshold)](int64_t i)
            CMTP2_LAMBDA { return mask_to_neg_inf(entries[i], mask_threshold); };
    triangle_.set_w(column_count_, [=](int64_t l) CMTP2_LAMBDA {
      return entries[join + l] - load_left_side(high + l);
    });
    triangle_.template count<WithDiagonal>(column_count_, [=](int64_t k) CMTP2_LAMBDA {
      return load_left_side(low + k) - entries[meet + k];
    }, [=](int64_t k, Counts as_low, Counts as_high) CMTP2_LAMBDA {
      const auto add = [=](int64_t row, Counts increment) CMTP2_LAMBDA {
        counts[row + k] = Overwrite ? increment : counts[row + k] + increment;
      };
      add(low, as_low), add(meet, -as_low), add(high, as_high), add(join, -as_high);
    });
  }

  const Limits limits_;
  const int64_t point_count_, column_count_, leading_axis_count_, pitch_;
  std::vector<int64_t> coordinates_;  // [position, leading axis], each times its axis's stride
  Buffer<Vec<T>> entries_;
  Buffer<Counts> counts_;
  Buffer<Int<T>> packed_;
  Triangle<T> triangle_;
};

}  // namespace cmtp2
