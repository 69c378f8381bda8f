// The validity check, quantiles and CRPS of a binned distribution, each in one pass over log_cdf.
//
// The reference methods in distributions/binned.py explain the formulas.
#include <functional>

#include "ops/interface.h"
#include "runtime/buffer.h"
#include "runtime/parallel.h"
#include "runtime/strided.h"
#include "simd/math.h"

namespace cmtp2 {
namespace {

// Reads one row of log_cdf as T, and its exponential as Real. The last entry pads the row.
template <class T, class Real>
class RowReader {
 public:
  static constexpr int W = kLanes<Real>;

  explicit RowReader(const Matrix& log_cdf)
      : log_cdf_(log_cdf), log_cdf_row_(log_cdf.column_count), cdf_(W + log_cdf.column_count) {
    cdf_[W - 1] = 0;
  }

  const T* log_cdf_row() const { return log_cdf_row_.data(); }
  const Real* cdf() const { return cdf_.data() + W; }  // Entry -1 is 0.

  CMTP2_INLINE void read(int64_t row) {
    T* const log_cdf_row = log_cdf_row_.data();
    Real* const cdf = cdf_.data() + W;
    const int64_t column_count = log_cdf_.column_count;
    read_row<T>(log_cdf_.view, row * log_cdf_.view.row_stride, column_count,
                [=](int64_t k, Vec<T> entries) CMTP2_LAMBDA {
      store(log_cdf_row + k, entries);
      if constexpr (kLanes<T> == W) {
        store(cdf + k, entries);
      } else {
        store(cdf + k, to_doubles<0>(entries));
        store(cdf + k + W, to_doubles<1>(entries));
      }
    });
    for (int64_t k = 0; k < column_count; k += W) store(cdf + k, exp_or_zero(load(cdf + k)));
  }

 private:
  const Matrix& log_cdf_;
  Buffer<T> log_cdf_row_;
  Buffer<Real> cdf_;
};

// Counts, for each query, the entries below it. A row's exponentials cost more than this does, so a
// binary search would save little. `queries` and bin_indices must be padded as a Buffer is.
template <class T>
CMTP2_INLINE void count_below(const T* entries, int64_t n, const T* queries, int64_t query_count,
                              Int<T>* bin_indices) {
  constexpr int W = kLanes<T>;
  for (int64_t i = 0; i < query_count; i += 2 * W) {
    const Vec<T> first = load(queries + i), second = load(queries + i + W);
    Vec<Int<T>> below_first{}, below_second{};
#pragma GCC unroll 4
    for (int64_t k = 0; k < n; ++k)
      below_first -= entries[k] < first, below_second -= entries[k] < second;
    store(bin_indices + i, below_first);
    store(bin_indices + i + W, below_second);
  }
}

// Returns the smallest T that is at least x, so that a T compares with it as with x.
template <class T>
T round_up_to(double x) {
  return T(x) < x ? std::nextafter(T(x), kInfinity<T>) : T(x);
}

double compute_excess(const Tail& tail, double depth) {
  const double untruncated = depth - std::log(tail.retained_mass);
  if (tail.truncated_mass == 0) return tail.scale * std::min(untruncated, tail.scaled_truncation);
  return tail.scale * (std::min(untruncated, tail.scaled_truncation) -
                       std::log1p(std::exp(-std::abs(untruncated - tail.scaled_truncation))));
}

// Returns the quantile before it is rounded and clamped to the bin. log_cdf is at the inner edge.
double compute_open_bin_quantile(const Bins& bins, int64_t k, double log_cdf, double p,
                                 double min_fraction) {
  if (bins.low[k] == bins.high[k]) return bins.low[k];
  if (k == 0)
    return bins.high[k] + bins.step - compute_excess(bins.lower_tail, log_cdf - std::log(p));
  const double depth = std::log(-std::expm1(log_cdf) / (1 - p));
  return bins.low[k] + bins.upper_tail.scale * maximum(depth, min_fraction);
}

// Returns the mean distance from `excess` to a draw from the tail.
double compute_tail_distance(const Tail& tail, double step, double excess) {
  const double start = step > 0 ? std::ceil(excess) : excess;
  const double area = tail.mean + tail.truncated_area / tail.retained_mass;
  const double above =
      (std::exp(-start / tail.scale) - tail.truncated_mass) * (area + start - excess);
  return excess - tail.mean +
         2 * (above - tail.truncated_area + tail.truncated_mass * start) / tail.retained_mass;
}

// Returns the mean distance from y to a draw from bin k.
CMTP2_INLINE double compute_bin_distance(const Bins& bins, int64_t k, double y) {
  const double low = bins.low[k], high = bins.high[k], step = bins.step;
  const double inside = minimum(maximum(y, low), high), outside = std::abs(y - inside);
  if (low == high) return outside;
  if (k == 0) return outside + compute_tail_distance(bins.lower_tail, step, high - inside);
  const double x = inside - low, width = high - low + step;
  if (high == kInfinity<double>) return outside + compute_tail_distance(bins.upper_tail, step, x);
  const double count = step > 0 ? std::ceil(x) : x;
  return outside + (width - step) / 2 - x + count * (2 * x - count + step) / width;
}

}  // namespace

void check_log_cdf(const Matrix& log_cdf, ParallelContext& context) {
  dispatch_compute_dtype(log_cdf.view.dtype, [&]<class T>(T) {
    constexpr int W = kLanes<T>;
    context.parallel_for(ceil_div(log_cdf.row_count, W), 8.0 * log_cdf.column_count,
                         [&](TaskQueue& tasks) {
      tasks.for_each([&](int64_t task) {
        int64_t offsets[W];
        const int lane_count = int(std::min<int64_t>(W, log_cdf.row_count - task * W));
        compute_row_offsets(log_cdf.view, task * W, lane_count, offsets);
        Vec<T> last = splat(-kInfinity<T>);
        Vec<Int<T>> has_decrease{};
        read_lanes<T>(log_cdf.view, offsets, log_cdf.column_count,
                      [&](int64_t, Vec<T> entries) CMTP2_LAMBDA {
          has_decrease |= ~(std::exchange(last, entries) <= entries);
        });
        if (to_bitmask(has_decrease | (last != 0))) throw InvalidInput{};
      });
    });
  });
}

void compute_quantiles(const Matrix& log_cdf, const Bins& bins, std::span<const double> levels,
                       double* result, ParallelContext& context) {
  const int64_t level_count = levels.size(), last_bin_index = log_cdf.column_count - 1;
  advise_huge_pages(result, log_cdf.row_count * level_count);
  dispatch_compute_dtype(log_cdf.view.dtype, [&]<class T>(T) {
    Buffer<T> log_levels(level_count);
    for (int64_t q = 0; q < level_count; ++q) log_levels[q] = round_up_to<T>(std::log(levels[q]));
    context.parallel_for(log_cdf.row_count, 6.0 * log_cdf.column_count + 15 * level_count,
                         [&](TaskQueue& tasks) {
      RowReader<T, double> row(log_cdf);
      Buffer<Int<T>> bin_indices(level_count);
      tasks.for_each([&](int64_t i) {
        row.read(i);
        count_below(row.log_cdf_row(), last_bin_index, log_levels.data(), level_count,
                    bin_indices.data());
        // Local copies stay in registers across the stores.
        const double *const cdf = row.cdf(), *const lows = bins.low, *const highs = bins.high;
        const double *p = levels.data(), step = bins.step;
        const double min_fraction = std::numeric_limits<double>::epsilon() * last_bin_index;
        double* destination = result + i * level_count;
        for (const uint64_t closed_bin_count = last_bin_index - 1;
             const int64_t k : std::span(bin_indices.data(), level_count)) {
          const double low = lows[k], high = highs[k];
          const double fraction = maximum((*p - cdf[k - 1]) / (cdf[k] - cdf[k - 1]), min_fraction);
          double y = low + (high - low + step) * fraction;
          if (uint64_t(k - 1) >= closed_bin_count) [[unlikely]]
            y = compute_open_bin_quantile(bins, k, row.log_cdf_row()[k - (k > 0)], *p,
                                          min_fraction);
          *destination++ = minimum(maximum(step > 0 ? std::ceil(y) - 1 : y, low), high), ++p;
        }
      });
    });
  });
}

void compute_crps(const Matrix& log_cdf, const Bins& bins, const Targets& targets, double* result,
                  ParallelContext& context) {
  constexpr int64_t kRowsPerTask = 32;  // One call of count_below finds their targets' bins.
  const int64_t bin_count = log_cdf.column_count;
  dispatch_compute_dtype(log_cdf.view.dtype, [&]<class T>(T) {
    std::vector<T> gaps(bin_count + kLanes<T>), spreads(bin_count + kLanes<T>);
    for (int64_t k = 0; k + 1 < bin_count; ++k)
      gaps[k] = T(targets.means[k + 1] - targets.means[k]);
    std::copy_n(targets.spreads, bin_count, spreads.begin());
    context.parallel_for(ceil_div(log_cdf.row_count, kRowsPerTask),
                         kRowsPerTask * (3.0 * bin_count + 40), [&](TaskQueue& tasks) {
      RowReader<T, T> row(log_cdf);
      tasks.for_each([&](int64_t task) {
        const int64_t first = task * kRowsPerTask,
                      n = std::min(kRowsPerTask, log_cdf.row_count - first);
        double ys[kRowsPerTask] = {};
        int64_t bin_indices[kRowsPerTask];
        std::copy_n(targets.y + first, n, ys);
        count_below(targets.thresholds, bin_count - 1, ys, n, bin_indices);
        for (int64_t i = first; i < first + n; ++i) {
          row.read(i);
          const int64_t k = bin_indices[i - first];
          const T* const cdf = row.cdf();
          Vec<T> sum{};
          for (int64_t j = 0; j < bin_count; j += kLanes<T>) {
            const Vec<T> cdf_right = load(cdf + j), mass = cdf_right - load(cdf + j - 1);
            const Vec<T> error = iota<T>() >= T(k - j) ? cdf_right - 1 : cdf_right;
            sum += error * error * load(&gaps[j]) - mass * mass * load(&spreads[j]);
          }
          const double y = targets.y[i], cdf_left = cdf[k - 1], cdf_right = cdf[k];
          result[i] = reduce_lanes(sum, std::plus{}) +
                      (cdf_left + cdf_right - 1) * (y - targets.means[k]) +
                      (cdf_right - cdf_left) * compute_bin_distance(bins, k, y);
        }
      });
    });
  });
}

}  // namespace cmtp2
