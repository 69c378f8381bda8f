// The interface of the estimators' kernels. It mirrors backends/interface.py, which has the shapes.
#pragma once

#include <utility>

#include "ops/interface.h"

namespace cmtp2 {

// Every void pointer points to a contiguous array of `dtype`.
struct BackboneArgs {
  Dtype dtype;
  const void *parameters, *signs, *output_scales, *output_offsets;
  const int64_t* sources;
  const void *centres, *gains, *knots, *ramp_gains, *means;
  double ramp_height, max_score;
  int64_t member_count, feature_count, number_count, ramp_count, input_count, width, output_count;
};

struct LayerShape {
  int64_t input_count, output_count;
  int64_t input_signs, output_signs;  // offsets in `signs`
  int64_t weight, bias;               // offsets in `parameters`, of the first member's entries
};

// The position of each tensor in `parameters`, and in its gradient.
struct ParameterLayout {
  explicit ParameterLayout(const BackboneArgs& args) {
    const int64_t inputs = args.input_count, width = args.width, outputs = args.output_count;
    layers[0] = {inputs, width + outputs, 0, inputs, 0, 0};
    layers[1] = {width, width, inputs, inputs, 0, 0};
    layers[2] = {width, outputs, inputs, inputs + width, 0, 0};
    const auto allocate = [&](int64_t size) {
      return std::exchange(head, head + args.member_count * size);
    };
    for (LayerShape& layer : layers)
      layer.weight = allocate(layer.input_count * layer.output_count);
    for (LayerShape& layer : layers) layer.bias = allocate(layer.output_count);
    emphasis = allocate(args.feature_count);
  }

  LayerShape layers[3];
  int64_t emphasis, head = 0;
};

constexpr int kMaxComponentCount = 8;

struct HeadArgs {
  const float *weight, *bias;
  int64_t parameter_count, bin_count, component_count;
  float span, min_slope, point_mass_position, max_log_scale, min_probability;
};

struct TrainingBatch {
  const float *x, *positions, *weights;
  const int64_t *folds, *member_folds;
  int64_t row_count;
  std::span<const int64_t> row_indices;
};

struct AdamArgs {
  float *parameters, *averaged_parameters, *first_moments, *second_moments, *step;
  const float *gradient, *floors, *l1_fractions;
  int64_t parameter_count, weight_count, penalized_count;
  float beta1, beta2, epsilon;
  float learning_rate, decay_factor, l1_threshold, averaging;
};

// x is [group_count, row_count, feature_count], with one group for all members or one for each.
// The result is [member_count, row_count, output_count].
void compute_network_outputs(const BackboneArgs& args, const void* x, int64_t group_count,
                             int64_t row_count, void* result, ParallelContext& context);

void compute_network_gradient(const BackboneArgs& args, const HeadArgs& head,
                              const TrainingBatch& batch, float* gradient,
                              ParallelContext& context);

void run_adam_step(const AdamArgs& args, ParallelContext& context);

}  // namespace cmtp2
