// The bindings of the sweeps of AxisTP2Loss, and of its observed range.
#pragma once

#include "bindings/common.h"

namespace cmtp2::bindings {

inline void run_sweeps(py::object x, py::object span_values, py::handle py_args, py::object points,
                       py::object a, py::object weights) {
  ArgumentReader reader;
  SweepArgs args{.x = read_matrix(reader, {"x", x}, kComputeDtypes),
                 .point_mass_row_count = get_value<"point_mass_row_count", int64_t>(py_args),
                 .draw_bits = get_in_range<"draw_bits", int64_t>(py_args, 1, 24)};
  const Dtype dtype = args.x.view.dtype;
  const int64_t denominator = int64_t{1} << args.draw_bits;
  const TensorArgument& draws =
      reader.read_input(get_field<"draws">(py_args), kInt64).check_ndim(3, 3);
  args.draws = draws.get_indices(0, denominator - 1);
  args.feature_count = draws.shape()[0];
  args.anchor_count = draws.shape()[1];
  args.value_count =
      check_range("the number of values of a sweep", draws.shape()[2] - 1, 2, kMaxChainRowCount);
  if (const Argument field{"span_values", span_values}; !field.value.is_none()) {
    const TensorArgument& span_tensor = reader.read_input(field, dtype).check_ndim(2, 2);
    args.span_value_count = span_tensor.shape()[1];
    args.span_values =
        span_tensor.check_shape({args.feature_count, args.span_value_count}).get_data();
  }
  check_range("the number of rows of x", args.x.row_count, 1, kMaxInt32 - args.span_value_count);

  const auto read_indices = [&](Argument field, int64_t count, int64_t minimum, int64_t maximum) {
    return reader.read_input(field, kInt64).check_entry_count(count).get_indices(minimum, maximum);
  };
  const int64_t sweep_count = args.feature_count * args.anchor_count;
  const int64_t bound_count = args.anchor_count * (args.value_count + 1);
  args.row_indices =
      read_indices(get_field<"row_indices">(py_args), sweep_count, 0, args.x.row_count - 1);
  args.column_indices = read_indices(get_field<"column_indices">(py_args), args.feature_count, 0,
                                     args.x.column_count - 1);
  args.signs = read_indices(get_field<"signs">(py_args), args.feature_count, -1, 1);
  args.min_draws = read_indices(get_field<"min_draws">(py_args), bound_count, 0, denominator - 1);
  args.max_draws = read_indices(get_field<"max_draws">(py_args), bound_count, 0, denominator);
  args.pair_counts =
      read_indices(get_field<"pair_counts">(py_args), args.value_count, 1, INT64_MAX);

  const int64_t point_count = sweep_count * args.value_count;
  run_kernel(
      1, compute_sweeps, args,
      SweepResult{.points = reader.read_output({"points", points}, dtype)
                                .check_shape({point_count, args.x.column_count})
                                .get_data(),
                  .a = reader.read_output_array<int64_t>({"a", a}, kInt64, point_count),
                  .weights = reader.read_output_array({"weights", weights}, dtype, sweep_count)});
}

inline void run_extend_range(py::object x, py::object bounds, py::object column_indices,
                             py::object result) {
  ArgumentReader reader;
  RangeArgs args{.x = read_matrix(reader, {"x", x}, kComputeDtypes)};
  const Dtype dtype = args.x.view.dtype;
  check_range("the number of rows of x", args.x.row_count, 0, kMaxInt32);
  args.bounds = read_matrix(reader, {"bounds", bounds}, dtype);
  check_range("the number of columns of bounds", args.bounds.column_count, 2, 2);
  args.column_indices = reader.read_input({"column_indices", column_indices}, kInt64)
                            .check_entry_count(args.bounds.row_count)
                            .get_indices(0, args.x.column_count - 1);
  run_kernel(1, extend_range, args,
             reader.read_output_array({"result", result}, dtype, 2 * args.bounds.row_count));
}

}  // namespace cmtp2::bindings
