// The sweeps of AxisTP2Loss. backends/reference/sweeps.py explains them. Its forty small operations
// cost as much as a small network's whole training step.
#include <algorithm>
#include <cmath>

#include "ops/interface.h"
#include "runtime/parallel.h"
#include "runtime/strided.h"
#include "sort/argsort.h"

namespace cmtp2 {
namespace {

template <class T>
class FeatureSweeper {
 public:
  FeatureSweeper(const SweepArgs& args, int64_t feature, const std::vector<T>& pool)
      : args_(args), feature_(feature) {
    for (int64_t start = 0, i = 1, size = pool.size(); i <= size; ++i) {
      if (i < size && !(pool[i] > pool[i - 1])) continue;
      if (i - start >= args_.point_mass_row_count) add_point_mass(distinct_.size());
      distinct_.push_back(pool[start]);
      start = i;
    }
    max_rank_ = distinct_.size() - 1;
    // The reference's roll wraps around, which adds a step from max_rank_ that is never taken.
    if (is_first_point_mass_) steps_.push_back(max_rank_);
  }

  void write_sweep(int64_t anchor, const SweepResult& result) const {
    const int64_t value_count = args_.value_count, sweep = feature_ * args_.anchor_count + anchor;
    int64_t* const a = result.a + sweep * value_count;
    select_ranks(anchor, args_.draws + sweep * (value_count + 1), a);
    const StridedView x = args_.x.view;
    const T* const row = static_cast<const T*>(x.data) + args_.row_indices[sweep] * x.row_stride;
    for (int64_t v = 0; v < value_count; ++v) {
      T* const point =
          static_cast<T*>(result.points) + (sweep * value_count + v) * args_.x.column_count;
      for (int64_t j = 0; j < args_.x.column_count; ++j) point[j] = row[j * x.column_stride];
      point[args_.column_indices[feature_]] = distinct_[a[v]];
      a[v] *= args_.signs[feature_];
    }
    const T normalized_pair_count =
        T(value_count * (value_count - 1) / 2.0 / (args_.feature_count * args_.anchor_count));
    static_cast<T*>(result.weights)[sweep] =
        normalized_pair_count / T(args_.pair_counts[std::min(max_rank_, value_count - 1)]);
  }

 private:
  void add_point_mass(int64_t rank) {
    is_first_point_mass_ |= rank == 0;
    if (rank > 0 && (steps_.empty() || steps_.back() != rank - 1)) steps_.push_back(rank - 1);
    steps_.push_back(rank);
  }

  void select_ranks(int64_t anchor, const int64_t* draws, int64_t* ranks) const {
    const int64_t value_count = args_.value_count, denominator = int64_t{1} << args_.draw_bits;
    const int64_t jitter_range = std::max<int64_t>(max_rank_ - (value_count - 2), 1);
    for (int64_t v = 0, i = anchor * (value_count + 1); v < value_count; ++v, ++i) {
      const int64_t clamped_draw = std::clamp(draws[v], args_.min_draws[i], args_.max_draws[i]);
      ranks[v] =
          ((clamped_draw * jitter_range >> args_.draw_bits) + (max_rank_ + 1) * v) / value_count;
    }
    const size_t step_index = (draws[value_count] + anchor * denominator) * int64_t(steps_.size()) /
                              (args_.anchor_count * denominator * 3 / 4);
    if (step_index >= steps_.size() || steps_[step_index] >= max_rank_) return;
    const int64_t step = steps_[step_index];
    const int64_t upper_index = std::upper_bound(ranks, ranks + value_count, step) - ranks;
    const int64_t lower_index = std::clamp<int64_t>(upper_index - 1, 0, value_count - 2);
    ranks[lower_index] = step;
    ranks[lower_index + 1] = step + 1;
  }

  const SweepArgs& args_;
  const int64_t feature_;
  std::vector<T> distinct_;
  std::vector<int64_t> steps_;  // the lower rank of each step to or from a point mass
  int64_t max_rank_;
  bool is_first_point_mass_ = false;
};

// Returns a feature's values from x and span_values in ascending order, with any NaN last.
template <class T>
std::vector<T> build_pool(const SweepArgs& args, int64_t feature, Argsort<T>& argsort) {
  std::vector<T> pool(args.x.row_count + args.span_value_count, kNaN<T>);
  Buffer<T> keys(pool.size());
  int32_t n = 0;
  const auto add = [&](T value) { keys[n] = value, n += value == value; };
  const StridedView x = args.x.view;
  const T* const column =
      static_cast<const T*>(x.data) + args.column_indices[feature] * x.column_stride;
  for (int64_t i = 0; i < args.x.row_count; ++i) add(column[i * x.row_stride]);
  for (int64_t i = 0; i < args.span_value_count; ++i)
    add(static_cast<const T*>(args.span_values)[feature * args.span_value_count + i]);
  const SortOrder order = argsort(keys.data(), n);
  for (int32_t rank = 0; rank < n; ++rank) pool[n - 1 - rank] = keys[order[rank]];
  return pool;
}

}  // namespace

void compute_sweeps(const SweepArgs& args, const SweepResult& result, ParallelContext& context) {
  const double cycles_per_task = double(args.value_count) * (args.x.column_count + 20);
  dispatch_compute_dtype(args.x.view.dtype, [&]<class T>(T) {
    Argsort<T> argsort;
    context.serial_for(args.feature_count,
                       20.0 * args.x.row_count + args.anchor_count * cycles_per_task,
                       [&](int64_t f) {
      const FeatureSweeper<T> sweeper(args, f, build_pool(args, f, argsort));
      context.serial_for(args.anchor_count, cycles_per_task,
                         [&](int64_t i) { sweeper.write_sweep(i, result); });
    });
  });
}

void extend_range(const RangeArgs& args, void* result, ParallelContext& context) {
  dispatch_compute_dtype(args.x.view.dtype, [&]<class T>(T) {
    const StridedView x = args.x.view, bounds = args.bounds.view;
    context.serial_for(args.bounds.row_count, 2.0 * args.x.row_count, [&](int64_t f) {
      T low = kInfinity<T>, high = -kInfinity<T>;
      const auto include = [&](const StridedView& view, int64_t row, int64_t column) {
        const T value =
            static_cast<const T*>(view.data)[row * view.row_stride + column * view.column_stride];
        if (std::isfinite(value)) low = std::min(low, value), high = std::max(high, value);
      };
      include(bounds, f, 0), include(bounds, f, 1);
      for (int64_t row = 0; row < args.x.row_count; ++row) include(x, row, args.column_indices[f]);
      static_cast<T*>(result)[2 * f] = low <= high ? low : kNaN<T>;
      static_cast<T*>(result)[2 * f + 1] = low <= high ? high : kNaN<T>;
    });
  });
}

}  // namespace cmtp2
