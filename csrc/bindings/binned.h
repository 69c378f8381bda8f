// The bindings of a binned distribution's queries.
#pragma once

#include "bindings/common.h"

namespace cmtp2::bindings {

inline Tail read_tail(py::handle tail) {
  return {.scale = get_value<"scale", double>(tail),
          .scaled_truncation = get_value<"scaled_truncation", double>(tail),
          .truncated_mass = get_value<"truncated_mass", double>(tail),
          .retained_mass = get_value<"retained_mass", double>(tail),
          .truncated_area = get_value<"truncated_area", double>(tail),
          .mean = get_value<"mean", double>(tail)};
}

inline Bins read_bins(ArgumentReader& reader, py::handle bins, int64_t bin_count) {
  return {.low = read_doubles<"low">(reader, bins, bin_count),
          .high = read_doubles<"high">(reader, bins, bin_count),
          .step = get_value<"step", double>(bins),
          .lower_tail = read_tail(get_value<"lower_tail">(bins)),
          .upper_tail = read_tail(get_value<"upper_tail">(bins))};
}

inline bool run_is_log_cdf(py::object log_cdf, int thread_count) {
  ArgumentReader reader;
  return run_kernel(thread_count, check_log_cdf, read_matrix(reader, {"log_cdf", log_cdf}));
}

inline void run_quantiles(py::object log_cdf, py::handle bins, const std::vector<double>& levels,
                          py::object result, int thread_count) {
  ArgumentReader reader;
  const Matrix matrix = read_matrix(reader, {"log_cdf", log_cdf});
  const Bins bin_args = read_bins(reader, bins, matrix.column_count);
  const int64_t level_count = check_range<int64_t>(
      "len(levels)", levels.size(), 0, INT64_MAX / std::max<int64_t>(matrix.row_count, 1));
  run_kernel(thread_count, compute_quantiles, matrix, bin_args, levels,
             reader.read_output_array<double>({"result", result}, kDouble,
                                              matrix.row_count * level_count));
}

inline void run_crps(py::object log_cdf, py::handle bins, py::handle targets, py::object result,
                     int thread_count) {
  ArgumentReader reader;
  const Matrix matrix = read_matrix(reader, {"log_cdf", log_cdf});
  const Bins bin_args = read_bins(reader, bins, matrix.column_count);
  const Targets args{
      .y = read_doubles<"y">(reader, targets, matrix.row_count),
      .thresholds = read_doubles<"thresholds">(reader, targets, matrix.column_count - 1),
      .means = read_doubles<"means">(reader, targets, matrix.column_count),
      .spreads = read_doubles<"spreads">(reader, targets, matrix.column_count)};
  run_kernel(thread_count, compute_crps, matrix, bin_args, args,
             reader.read_output_array<double>({"result", result}, kDouble, matrix.row_count));
}

}  // namespace cmtp2::bindings
