// The bindings of log_cumulative_softmax.
#pragma once

#include "bindings/common.h"

namespace cmtp2::bindings {

inline void run_log_cdf(py::object logits, py::object result, py::object saved_softmax,
                        int thread_count) {
  ArgumentReader reader;
  const Matrix matrix = read_matrix(reader, {"logits", logits});
  const Dtype dtype = get_compute_dtype(matrix.view.dtype);
  const int64_t entry_count = matrix.row_count * matrix.column_count;
  run_kernel(
      thread_count, compute_log_cdf, matrix,
      reader.read_output_array({"result", result}, dtype, entry_count),
      reader.read_optional_output({"saved_softmax", saved_softmax}, dtype, entry_count).data);
}

inline void run_log_cdf_backward(py::object logits, py::object saved_softmax,
                                 py::object grad_output, py::object result, int thread_count) {
  ArgumentReader reader;
  const Matrix matrix = read_matrix(reader, {"logits", logits});
  const Dtype dtype = get_compute_dtype(matrix.view.dtype);
  const int64_t entry_count = matrix.row_count * matrix.column_count;
  const void* const softmax_data =
      saved_softmax.is_none()
          ? nullptr
          : reader.read_input_array({"saved_softmax", saved_softmax}, dtype, entry_count);
  const StridedView grad_output_view =
      reader.read_input({"grad_output", grad_output}, get_readable_dtypes(dtype))
          .check_shape({matrix.row_count, matrix.column_count})
          .to_strided();
  run_kernel(thread_count, compute_log_cdf_backward, matrix, softmax_data, grad_output_view,
             reader.read_output_array({"result", result}, dtype, entry_count));
}

}  // namespace cmtp2::bindings
