// The kernels' interface. It mirrors backends/interface.py, and the bindings check the shapes.
//
// A kernel's compute dtype is double for a float64 input, and otherwise float. Every void pointer
// here points to a contiguous array of that dtype.
#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "runtime/views.h"

namespace cmtp2 {

class ParallelContext;

using Shape = std::vector<int64_t>;

inline int64_t count_points(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

struct Limits {
  double mask_threshold;  // an entry at or below it stands for log 0
  double max_log_prob;    // the largest valid entry
};

// Thrown for invalid contents, such as a finite entry above max_log_prob or an index out of range.
struct InvalidInput {};

struct ChainArgs {
  // With several grid axes, it is contiguous and in the compute dtype.
  StridedView log_cdf;  // [chain_count, row_count, point_count]
  StridedView a;        // [chain_count, row_count]; null if the rows ascend
  int64_t chain_count, row_count;
  Shape grid_shape;
  Limits limits;
  double scale;  // the weight of one quadruple
  bool is_summed;
  bool skip_inf;  // whether an entry of +inf is in no quadruple
};

struct ChainResult {
  void* value;  // one entry if is_summed, else [chain_count]
  void* grad;   // shaped as log_cdf; null to skip the gradient
};

struct LatticeArgs {
  DenseView log_cdf;       // [row_count, point_count], in the compute dtype
  StridedView meet, join;  // [pair_count, point_count]
  const int64_t* pairs;    // [2, pair_count]; null for all pairs
  int64_t row_count, pair_count;
  Shape grid_shape;
  Limits limits;
  double scale;
};

// Every field but `value` is null when the gradient is skipped.
struct LatticeResult {
  void *value, *grad, *count_scale;
  DenseView meet_counts, join_counts;
};

struct ScaleGradientArgs {
  DenseView source;         // [output_count, entries_per_output]: counts or a gradient
  const void* grad_output;  // [output_count]
  const void* count_scale;  // the gradient of one count, if `source` holds counts
  int64_t output_count, entries_per_output;
};

// These three mirror the named tuples of backends/cpp/binned.py.
struct Tail {
  double scale, scaled_truncation, truncated_mass, retained_mass, truncated_area, mean;
};

struct Bins {
  const double *low, *high;  // [column_count]
  double step;
  Tail lower_tail, upper_tail;
};

struct Targets {
  const double* y;                // [row_count]
  const double* thresholds;       // [column_count - 1], the finite ones
  const double *means, *spreads;  // [column_count]
};

// These two mirror SweepArgs and Sweeps of backends/interface.py.
struct SweepArgs {
  Matrix x;
  const void* span_values;  // [feature_count, span_value_count]
  const int64_t *draws, *row_indices, *column_indices, *signs, *min_draws, *max_draws, *pair_counts;
  int64_t feature_count, span_value_count, anchor_count, value_count, point_mass_row_count,
      draw_bits;
};

struct SweepResult {
  void* points;
  int64_t* a;
  void* weights;
};

struct RangeArgs {
  Matrix x, bounds;  // bounds is [feature_count, 2]
  const int64_t* column_indices;
};

// These two mirror the named tuples of backends/cpp/normal.py and quadrature.py.
struct NormalArgs {
  DenseView z;
  int64_t entry_count;
  double tail_start;  // The continued fraction is used for z < -tail_start.
  int term_count;
};

struct QuadratureArgs {
  const double *a, *c, *x, *direction;
  int64_t entry_count;
  std::vector<double> nodes, weights;
  double log_density_cutoff;
  int newton_step_count;
};

struct MaxViolationArgs {
  DenseView log_cdf;            // [chain_count, row_count, column_count], by ascending a
  const int64_t* group_starts;  // [chain_count, row_count], the number of rows with a lesser a
  int64_t chain_count, row_count, column_count;
  double mask_threshold;
};

void compute_chain(const ChainArgs& args, const ChainResult& result, ParallelContext& context);

void compute_lattice(const LatticeArgs& args, const LatticeResult& result,
                     ParallelContext& context);

// Writes source * grad_output, times count_scale for counts, rounded to the result's dtype.
void scale_gradient(const ScaleGradientArgs& args, DenseView result, ParallelContext& context);

// `saved_softmax` is null, or has as many entries as the logits. It receives the unnormalized
// softmax, in a layout that only the backward kernel reads.
void compute_log_cdf(const Matrix& logits, void* result, void* saved_softmax,
                     ParallelContext& context);

void compute_log_cdf_backward(const Matrix& logits, const void* saved_softmax,
                              const StridedView& grad_output, void* result,
                              ParallelContext& context);

// Throws InvalidInput for a row that decreases, contains NaN or does not end in 0.
void check_log_cdf(const Matrix& log_cdf, ParallelContext& context);

void compute_quantiles(const Matrix& log_cdf, const Bins& bins, std::span<const double> levels,
                       double* result, ParallelContext& context);

void compute_crps(const Matrix& log_cdf, const Bins& bins, const Targets& targets, double* result,
                  ParallelContext& context);

void compute_sweeps(const SweepArgs& args, const SweepResult& result, ParallelContext& context);

// Writes the least and the greatest finite value of each column and its bounds, or NaN for none.
void extend_range(const RangeArgs& args, void* result, ParallelContext& context);

// On entry, `values` holds erfc(|z| / sqrt(2)). `grad` may be null.
void compute_normal_log_cdf(const NormalArgs& args, void* values, void* grad,
                            ParallelContext& context);

void compute_quadrature(const QuadratureArgs& args, double* integrals, double* partials,
                        ParallelContext& context);

// The result is [chain_count, column_count].
void compute_max_violation(const MaxViolationArgs& args, void* result, ParallelContext& context);

}  // namespace cmtp2
