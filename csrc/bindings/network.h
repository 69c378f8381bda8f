// The bindings of the estimators' kernels.
#pragma once

#include "bindings/common.h"
#include "ops/network/interface.h"

namespace cmtp2::bindings {

constexpr int64_t kMaxNetworkSize = 1 << 20;  // of each axis, so that a product of three fits

inline int64_t check_size(const char* name, int64_t size, int64_t minimum = 1) {
  return check_range(name, size, minimum, kMaxNetworkSize);
}

// `parameters` must have `head_parameter_count` entries after those of the backbone.
inline BackboneArgs read_backbone(ArgumentReader& reader, py::handle backbone,
                                  py::object parameters, Dtype dtype, int64_t feature_count,
                                  int64_t head_parameter_count) {
  BackboneArgs args{.dtype = dtype};
  const auto& sources = reader.read_input(get_field<"sources">(backbone), kInt64);
  const auto& ramp_gains =
      reader.read_input(get_field<"ramp_gains">(backbone), dtype).check_ndim(2, 2);
  const auto& output_scales = reader.read_input(get_field<"output_scales">(backbone), dtype);
  args.member_count = check_size("member_count", get_value<"member_count", int64_t>(backbone));
  args.width = check_size("width", get_value<"width", int64_t>(backbone));
  args.feature_count = check_size("the number of features", feature_count);
  args.number_count = check_size("the number of numeric features", ramp_gains.shape()[0], 0);
  args.ramp_count = check_size("the number of ramps", ramp_gains.shape()[1]);
  args.output_count = check_size("len(output_scales)", output_scales.entry_count());
  args.input_count =
      check_size("len(sources)", sources.entry_count(), args.number_count * (2 + args.ramp_count));
  args.ramp_height = get_value<"ramp_height", double>(backbone);
  args.max_score = get_value<"max_score", double>(backbone);

  const auto read = [&](Argument argument, int64_t entry_count) {
    return reader.read_input_array(std::move(argument), dtype, entry_count);
  };
  args.sources = sources.get_indices(0, feature_count - 1);
  args.ramp_gains = ramp_gains.get_data();
  args.output_scales = output_scales.get_data();
  args.output_offsets = read(get_field<"output_offsets">(backbone), args.output_count);
  args.signs =
      read(get_field<"signs">(backbone), args.input_count + args.width + args.output_count);
  args.centres = read(get_field<"centres">(backbone), args.number_count);
  args.gains = read(get_field<"gains">(backbone), args.number_count);
  args.knots = read(get_field<"knots">(backbone), args.number_count * (args.ramp_count + 1));
  args.means = read(get_field<"means">(backbone), args.input_count);
  args.parameters =
      read({"parameters", parameters}, ParameterLayout(args).head + head_parameter_count);
  return args;
}

template <FieldName name>
const float* read_floats(ArgumentReader& reader, py::handle object, int64_t entry_count) {
  return reader.read_input_array<float>(get_field<name>(object), kFloat, entry_count);
}

inline HeadArgs read_head(ArgumentReader& reader, py::handle head) {
  const auto& weight = reader.read_input(get_field<"weight">(head), kFloat).check_ndim(2, 2);
  const int64_t component_count =
      get_in_range<"component_count", int64_t>(head, 1, kMaxComponentCount);
  return {.weight = weight.get_data<float>(),
          .bias = read_floats<"bias">(reader, head, weight.shape()[0]),
          .parameter_count = check_size("the number of head parameters", weight.shape()[1]),
          .bin_count = check_size("the number of bins", weight.shape()[0] - 3 * component_count),
          .component_count = component_count,
          .span = get_value<"span", float>(head),
          .min_slope = get_value<"min_slope", float>(head),
          .point_mass_position = get_value<"point_mass_position", float>(head),
          .max_log_scale = get_value<"max_log_scale", float>(head),
          .min_probability = get_value<"min_probability", float>(head)};
}

inline void run_network_outputs(py::object py_x, py::object parameters, py::handle backbone,
                                py::object result, int thread_count) {
  ArgumentReader reader;
  const auto& x = reader.read_input({"x", py_x}, kComputeDtypes).check_ndim(3, 3);
  const BackboneArgs args = read_backbone(reader, backbone, parameters, x.dtype(), x.shape()[2], 0);
  const int64_t row_count = x.shape()[1], group_count = x.shape()[0] == 1 ? 1 : args.member_count;
  x.check_shape({group_count, row_count, args.feature_count});
  const auto& outputs = reader.read_output({"result", result}, x.dtype())
                            .check_shape({args.member_count, row_count, args.output_count});
  run_kernel(thread_count, compute_network_outputs, args, x.get_data(), group_count, row_count,
             outputs.get_data());
}

inline void run_network_gradient(py::object row_indices, py::object parameters, py::handle rows,
                                 py::handle backbone, py::handle py_head, py::object gradient,
                                 int thread_count) {
  ArgumentReader reader;
  const auto& x = reader.read_input(get_field<"x">(rows), kFloat).check_ndim(2, 2);
  const auto& indices = reader.read_input({"row_indices", row_indices}, kInt64);
  const HeadArgs head = read_head(reader, py_head);
  const BackboneArgs args =
      read_backbone(reader, backbone, parameters, kFloat, x.shape()[1], head.parameter_count);
  check_range<int64_t>("len(output_scales)", args.output_count, 2, 3);
  const int64_t row_count = x.shape()[0];
  const TrainingBatch batch{
      .x = x.get_data<float>(),
      .positions = read_floats<"positions">(reader, rows, 2 * row_count),
      .weights = read_floats<"weights">(reader, rows, row_count),
      .folds = reader.read_input_array<int64_t>(get_field<"folds">(rows), kInt64, row_count),
      .member_folds = reader.read_input_array<int64_t>(get_field<"member_folds">(rows), kInt64,
                                                       args.member_count),
      .row_count = row_count,
      .row_indices = {indices.get_indices(0, row_count - 1), size_t(indices.entry_count())}};
  const int64_t parameter_count = ParameterLayout(args).head + head.parameter_count;
  run_kernel(thread_count, compute_network_gradient, args, head, batch,
             reader.read_output_array<float>({"gradient", gradient}, kFloat, parameter_count));
}

inline void run_adam(py::object py_gradient, py::object py_scalars, py::handle state,
                     int thread_count) {
  ArgumentReader reader;
  const auto& gradient = reader.read_input({"gradient", py_gradient}, kFloat);
  const auto& floors = reader.read_input(get_field<"floors">(state), kFloat);
  const auto& l1_fractions = reader.read_input(get_field<"l1_fractions">(state), kFloat);
  const float* const scalars = reader.read_input_array<float>({"scalars", py_scalars}, kFloat, 4);
  const int64_t count = gradient.entry_count();
  const auto read_output = [&](Argument argument, int64_t entry_count) {
    return reader.read_output_array<float>(std::move(argument), kFloat, entry_count);
  };
  const AdamArgs args{
      .parameters = read_output(get_field<"parameters">(state), count),
      .averaged_parameters = read_output(get_field<"averaged_parameters">(state), count),
      .first_moments = read_output(get_field<"first_moments">(state), count),
      .second_moments = read_output(get_field<"second_moments">(state), count),
      .step = read_output(get_field<"step">(state), 1),
      .gradient = gradient.get_data<float>(),
      .floors = floors.get_data<float>(),
      .l1_fractions = l1_fractions.get_data<float>(),
      .parameter_count = count,
      .weight_count = check_range("len(floors)", floors.entry_count(), 0, count),
      .penalized_count =
          check_range("len(l1_fractions)", l1_fractions.entry_count(), 0, floors.entry_count()),
      .beta1 = get_value<"beta1", float>(state),
      .beta2 = get_value<"beta2", float>(state),
      .epsilon = get_value<"epsilon", float>(state),
      .learning_rate = scalars[0],
      .decay_factor = scalars[1],
      .l1_threshold = scalars[2],
      .averaging = scalars[3]};
  run_kernel(thread_count, run_adam_step, args);
}

}  // namespace cmtp2::bindings
