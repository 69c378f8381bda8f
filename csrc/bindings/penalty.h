// The bindings of the chain and lattice penalties, and of their backward pass.
#pragma once

#include "bindings/common.h"

namespace cmtp2::bindings {

constexpr DtypeSet kCountDtypes{kInt8, kInt16, kInt32};

inline Limits read_limits(py::handle limits) {
  return {.mask_threshold = get_in_range<"mask_threshold">(limits, -1e6, -1.0),
          .max_log_prob = get_in_range<"max_log_prob">(limits, 0.0, 1.0)};
}

// Returns the number of grid points.
inline int64_t check_grid(const Shape& grid_shape) {
  check_range("the number of grid axes", grid_shape.size(), 1, kMaxInt32);
  int64_t point_count = std::ranges::count(grid_shape, 0) ? 0 : 1;
  for (const int64_t size : grid_shape) {
    point_count *= check_range("the size of a grid axis", size, 0, TensorArgument::kMaxEntryCount);
    check_range("the number of grid points", point_count, 0, kMaxGridPointCount);
  }
  return point_count;
}

inline bool run_chain(py::handle py_args, py::handle result, py::handle limits, int thread_count) {
  ArgumentReader reader;
  ChainArgs args{.chain_count = get_value<"chain_count", int64_t>(py_args),
                 .row_count = get_in_range<"row_count", int64_t>(py_args, 0, kMaxChainRowCount),
                 .grid_shape = get_value<"grid_shape", Shape>(py_args),
                 .limits = read_limits(limits),
                 .scale = get_value<"scale", double>(py_args),
                 .is_summed = get_value<"is_summed", bool>(py_args),
                 .skip_inf = get_value<"skip_inf", bool>(py_args)};
  const int64_t point_count = check_grid(args.grid_shape);
  const bool is_multi_axis = args.grid_shape.size() > 1;
  const TensorArgument& log_cdf = reader.read_input(get_field<"log_cdf">(py_args),
                                                    is_multi_axis ? kComputeDtypes : kFloatDtypes);
  if (log_cdf.shape().size() == 2 && args.chain_count == 1)
    log_cdf.check_shape({args.row_count, point_count});
  else log_cdf.check_shape({args.chain_count, args.row_count, point_count});
  if (is_multi_axis) log_cdf.check_contiguous();
  args.log_cdf = log_cdf.to_strided();

  if (const Argument field = get_field<"a">(py_args); !field.value.is_none()) {
    const TensorArgument& a = reader.read_input(field, {kFloat, kDouble, kInt64});
    if (a.shape().size() == 1) a.check_shape({args.row_count});
    else a.check_shape({args.chain_count, args.row_count});
    args.a = a.to_strided();
  }
  const Dtype dtype = get_compute_dtype(log_cdf.dtype());
  const int64_t value_count = args.is_summed ? 1 : args.chain_count,
                entry_count = log_cdf.entry_count();
  return run_kernel(
      thread_count, compute_chain, args,
      ChainResult{
          .value = reader.read_output_array(get_field<"value">(result), dtype, value_count),
          .grad = reader.read_optional_output(get_field<"grad">(result), dtype, entry_count).data});
}

inline bool run_lattice(py::handle py_args, py::handle result, py::handle limits,
                        int thread_count) {
  ArgumentReader reader;
  const TensorArgument& log_cdf =
      reader.read_input(get_field<"log_cdf">(py_args), kComputeDtypes).check_ndim(2, kMaxInt32);
  const Dtype dtype = log_cdf.dtype();
  LatticeArgs args{.log_cdf = log_cdf.to_dense(),
                   .row_count = log_cdf.shape()[0],
                   .grid_shape = Shape(log_cdf.shape().begin() + 1, log_cdf.shape().end()),
                   .limits = read_limits(limits),
                   .scale = get_value<"scale", double>(py_args)};
  const int64_t point_count = check_grid(args.grid_shape);
  if (const Argument field = get_field<"pairs">(py_args); field.value.is_none()) {
    check_range("the number of rows, without pairs,", args.row_count, 0, kMaxChainRowCount);
    args.pair_count = args.row_count * (args.row_count - 1) / 2;
  } else {  // The kernel checks the indices' range, with the GIL released.
    const TensorArgument& pairs = reader.read_input(field, kInt64).check_ndim(2, 2);
    args.pair_count = pairs.shape()[1];
    args.pairs = pairs.check_shape({2, args.pair_count}).get_data<int64_t>();
  }
  Shape pair_shape(log_cdf.shape().begin(), log_cdf.shape().end());
  pair_shape[0] = args.pair_count;
  const auto read_corner = [&](Argument field) {
    return reader.read_input(field, get_readable_dtypes(dtype)).check_shape(pair_shape).to_matrix();
  };
  args.meet = read_corner(get_field<"meet">(py_args));
  args.join = read_corner(get_field<"join">(py_args));

  const auto read_counts = [&](Argument field) {
    return reader.read_optional_output(field, kCountDtypes, args.pair_count * point_count);
  };
  const int64_t entry_count = log_cdf.entry_count();
  return run_kernel(
      thread_count, compute_lattice, args,
      LatticeResult{
          .value = reader.read_output_array(get_field<"value">(result), dtype, 1),
          .grad = reader.read_optional_output(get_field<"grad">(result), dtype, entry_count).data,
          .count_scale =
              reader.read_optional_output(get_field<"count_scale">(result), dtype, 1).data,
          .meet_counts = read_counts(get_field<"meet_counts">(result)),
          .join_counts = read_counts(get_field<"join_counts">(result))});
}

inline void run_scale_gradient(py::sequence sources, py::object grad_output, py::object count_scale,
                               py::sequence results, int thread_count) {
  check_range("len(results)", results.size(), sources.size(), sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    ArgumentReader reader;
    const TensorArgument& factors = reader.read_input({"grad_output", grad_output}, kComputeDtypes);
    const Dtype dtype = factors.dtype();
    // Only a saved-tensor hook can give this argument a wrong dtype, so its name says that.
    const TensorArgument& source = reader.read_input(
        {"a saved gradient, as the unpack_hook of saved_tensors_hooks returns it,", sources[i]},
        {dtype, kInt8, kInt16, kInt32});
    const int64_t output_count = factors.entry_count();
    const ScaleGradientArgs args{
        .source = source.to_dense(),
        .grad_output = factors.get_data(),
        .count_scale = source.dtype() == dtype
                           ? nullptr
                           : reader.read_input_array({"count_scale", count_scale}, dtype, 1),
        .output_count = output_count,
        .entries_per_output = source.entry_count() / std::max<int64_t>(output_count, 1)};
    const int64_t entry_count = output_count * args.entries_per_output;
    source.check_entry_count(entry_count);
    const TensorArgument& result =
        reader.read_output({"result", results[i]}, get_readable_dtypes(dtype));
    run_kernel(thread_count, scale_gradient, args,
               result.check_entry_count(entry_count).to_dense());
  }
}

}  // namespace cmtp2::bindings
