// The Python module. Its bindings check every dtype, shape, stride and index that a kernel's memory
// safety depends on. They are in headers because each translation unit that includes pybind11 adds
// seconds to the build, once for each instruction set.
#include "bindings/binned.h"
#include "bindings/log_cdf.h"
#include "bindings/max_violation.h"
#include "bindings/network.h"
#include "bindings/penalty.h"
#include "bindings/sort.h"
#include "bindings/special.h"
#include "bindings/sweeps.h"

PYBIND11_MODULE(CMTP2_MODULE, module) {
  using namespace cmtp2::bindings;
  using py::literals::operator""_a;
  cmtp2::TensorExchange::initialize();
  module.def("chain", run_chain, "args"_a, "result"_a, "limits"_a, "thread_count"_a);
  module.def("lattice", run_lattice, "args"_a, "result"_a, "limits"_a, "thread_count"_a);
  module.def("scale_gradient", run_scale_gradient, "sources"_a, "grad_output"_a, "count_scale"_a,
             "results"_a, "thread_count"_a);
  module.def("log_cdf", run_log_cdf, "logits"_a, "result"_a, "saved_softmax"_a, "thread_count"_a);
  module.def("log_cdf_backward", run_log_cdf_backward, "logits"_a, "saved_softmax"_a,
             "grad_output"_a, "result"_a, "thread_count"_a);
  module.def("is_log_cdf", run_is_log_cdf, "log_cdf"_a, "thread_count"_a);
  module.def("quantiles", run_quantiles, "log_cdf"_a, "bins"_a, "levels"_a, "result"_a,
             "thread_count"_a);
  module.def("crps", run_crps, "log_cdf"_a, "bins"_a, "targets"_a, "result"_a, "thread_count"_a);
  module.def("sweeps", run_sweeps, "x"_a, "span_values"_a, "args"_a, "points"_a, "a"_a,
             "weights"_a);
  module.def("extend_range", run_extend_range, "x"_a, "bounds"_a, "column_indices"_a, "result"_a);
  module.def("normal_log_cdf", run_normal_log_cdf, "args"_a, "values"_a, "grad"_a,
             "thread_count"_a);
  module.def("quadrature", run_quadrature, "args"_a, "integrals"_a, "partials"_a, "thread_count"_a);
  module.def("max_violation", run_max_violation, "log_cdf"_a, "group_starts"_a, "mask_threshold"_a,
             "result"_a, "thread_count"_a);
  module.def("network_outputs", run_network_outputs, "x"_a, "parameters"_a, "backbone"_a,
             "result"_a, "thread_count"_a);
  module.def("network_gradient", run_network_gradient, "row_indices"_a, "parameters"_a, "rows"_a,
             "backbone"_a, "head"_a, "gradient"_a, "thread_count"_a);
  module.def("adam_step", run_adam, "gradient"_a, "scalars"_a, "state"_a, "thread_count"_a);
  module.def("order_and_count_deltas_float32", compute_order_and_count_deltas<float>, "keys"_a,
             "a"_a);
  module.def("order_and_count_deltas_float64", compute_order_and_count_deltas<double>, "keys"_a,
             "a"_a);
}
