// The binding that finds a chain's largest violation.
#pragma once

#include "bindings/common.h"

namespace cmtp2::bindings {

inline void run_max_violation(py::object log_cdf, py::object group_starts, double mask_threshold,
                              py::object result, int thread_count) {
  ArgumentReader reader;
  const TensorArgument& tensor =
      reader.read_input({"log_cdf", log_cdf}, kComputeDtypes).check_ndim(3, 3);
  MaxViolationArgs args{.log_cdf = tensor.to_dense(),
                        .chain_count = tensor.shape()[0],
                        .row_count = tensor.shape()[1],
                        .column_count = tensor.shape()[2],
                        .mask_threshold = mask_threshold};
  args.group_starts = reader.read_input({"group_starts", group_starts}, kInt64)
                          .check_shape({args.chain_count, args.row_count})
                          .get_indices(0, args.row_count);
  run_kernel(thread_count, compute_max_violation, args,
             reader.read_output_array({"result", result}, tensor.dtype(),
                                      args.chain_count * args.column_count));
}

}  // namespace cmtp2::bindings
