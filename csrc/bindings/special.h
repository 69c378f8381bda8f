// The bindings of the special functions: the normal log-CDF and the quadrature.
#pragma once

#include "bindings/common.h"

namespace cmtp2::bindings {

constexpr int kMaxIterationCount = 1024;  // These loops have no cancellation check.

inline void run_normal_log_cdf(py::handle py_args, py::object values, py::object grad,
                               int thread_count) {
  ArgumentReader reader;
  const TensorArgument& z = reader.read_input(get_field<"z">(py_args), kComputeDtypes);
  const NormalArgs args{.z = z.to_dense(),
                        .entry_count = z.entry_count(),
                        .tail_start = get_value<"tail_start", double>(py_args),
                        .term_count = get_in_range<"term_count">(py_args, 0, kMaxIterationCount)};
  run_kernel(thread_count, compute_normal_log_cdf, args,
             reader.read_output_array({"values", values}, z.dtype(), args.entry_count),
             reader.read_optional_output({"grad", grad}, z.dtype(), args.entry_count).data);
}

inline void run_quadrature(py::handle py_args, py::object integrals, py::object partials,
                           int thread_count) {
  ArgumentReader reader;
  const TensorArgument& a = reader.read_input(get_field<"a">(py_args), kDouble);
  const int64_t entry_count = a.entry_count();
  const QuadratureArgs args{
      .a = a.get_data<double>(),
      .c = read_doubles<"c">(reader, py_args, entry_count),
      .x = read_doubles<"x">(reader, py_args, entry_count),
      .direction = read_doubles<"direction">(reader, py_args, entry_count),
      .entry_count = entry_count,
      .nodes = get_value<"nodes", std::vector<double>>(py_args),
      .weights = get_value<"weights", std::vector<double>>(py_args),
      .log_density_cutoff = get_value<"log_density_cutoff", double>(py_args),
      .newton_step_count = get_in_range<"newton_step_count">(py_args, 0, kMaxIterationCount)};
  check_range("len(weights)", args.weights.size(), args.nodes.size(), args.nodes.size());
  run_kernel(
      thread_count, compute_quadrature, args,
      reader.read_output_array<double>({"integrals", integrals}, kDouble, entry_count),
      static_cast<double*>(
          reader.read_optional_output({"partials", partials}, kDouble, 3 * entry_count).data));
}

}  // namespace cmtp2::bindings
