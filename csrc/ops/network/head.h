// The gradient of nn/mixture.py's MixtureHead.interval_nll, in float32.
#pragma once

#include "ops/network/encoding.h"

namespace cmtp2 {

// An end of a target's interval. T there is heights[bin] + offset * slopes[bin].
struct Position {
  int64_t bin;
  float offset;
};

// The intervals of a block, as [lower end, upper end]. Entries past its rows are 0.
struct Intervals {
  Position positions[2][kBlockRows] = {};
  float heights[2][kBlockRows] = {}, has_point_mass[kBlockRows] = {};
};

// The quantities that the loss reads, or their gradient.
struct HeadValues {
  explicit HeadValues(const HeadArgs& args)
      : heights(args.bin_count),
        slopes(args.bin_count),
        weights(args.component_count),
        offsets(args.component_count),
        log_sharpness(args.component_count) {}

  std::vector<float> heights, slopes;                  // of T, for each bin
  std::vector<float> weights, offsets, log_sharpness;  // of the link, for each component
};

class Head {
 public:
  Head(const HeadArgs& args, const float* parameters) : args_(args), values_(args) {
    std::vector<float> z(args.bias, args.bias + args.bin_count + 3 * args.component_count);
    for (size_t i = 0; i < z.size(); ++i)
      z[i] = std::inner_product(parameters, parameters + args.parameter_count,
                                args.weight + i * args.parameter_count, z[i]);
    const float* const link = z.data() + args.bin_count;
    bin_fractions_ = compute_softmax(z.data(), args.bin_count);
    values_.weights = compute_softmax(link, args.component_count);
    std::copy_n(link + args.component_count, args.component_count, values_.offsets.begin());
    std::copy_n(link + 2 * args.component_count, args.component_count,
                values_.log_sharpness.begin());
    float height = -args.span / 2;
    for (int64_t bin = 0; bin < args.bin_count; ++bin) {
      values_.slopes[bin] = bin_fractions_[bin] * get_free_span() + args.min_slope;
      values_.heights[bin] = height += values_.slopes[bin];
    }
  }

  void set_interval(Intervals& intervals, int row, float lower, float upper) const {
    for (int end = 0; end < 2; ++end) {
      const float t = end ? upper : lower;
      const int64_t bin = t > 0 ? int64_t(std::ceil(std::min(t, float(args_.bin_count - 1)))) : 0;
      intervals.positions[end][row] = {bin, t - bin};
      intervals.heights[end][row] = values_.heights[bin] + (t - bin) * values_.slopes[bin];
    }
    intervals.has_point_mass[row] =
        lower < args_.point_mass_position && args_.point_mass_position < upper;
  }

  // Differentiates the block's weighted loss. It writes `grad_outputs`, and adds to `grad_values`.
  void differentiate(const PaddedMatrix<float>& outputs, int64_t output_count, int row_count,
                     const Intervals& intervals, const float* loss_weights,
                     PaddedMatrix<float>& grad_outputs, HeadValues& grad_values) const {
    float columns[3][kBlockRows] = {}, grad_heights[2][kBlockRows];
    for (int64_t output = 0; output < output_count; ++output)
      for (int row = 0; row < row_count; ++row) columns[output][row] = outputs[row][output];

    for (int row = 0; row < row_count; row += kLanes<float>) {
      const V log_scale = load(columns[1] + row),
              clamped = clamp(log_scale, -args_.max_log_scale, args_.max_log_scale);
      const V sharpness = exp(-clamped), location = load(columns[0] + row),
              lower = load(intervals.heights[0] + row), upper = load(intervals.heights[1] + row);
      const Residuals residuals{(lower - location) * sharpness, (upper - location) * sharpness,
                                (upper - lower) * sharpness};
      Component components[kMaxComponentCount];
      V mixture{};
      for (int64_t c = 0; c < args_.component_count; ++c) {
        components[c] = evaluate_component(residuals, c);
        mixture += values_.weights[c] * components[c].probability;
      }
      const Sigmoid mass = output_count > 2 ? Sigmoid(load(columns[2] + row)) : Sigmoid();
      const V has_mass = load(intervals.has_point_mass + row);
      const V grad_probability =
          -load(loss_weights + row) /
          (mass.complement * mixture + mass.value * has_mass + args_.min_probability);
      const V grad_mixture = grad_probability * mass.complement;

      V grad_lower{}, grad_upper{};  // of the residuals
      for (int64_t c = 0; c < args_.component_count; ++c) {
        const auto& [probability, lower_density, upper_density] = components[c];
        const V grad = grad_mixture * values_.weights[c], low = -grad * lower_density,
                high = grad * upper_density;
        const float offset = values_.offsets[c];
        grad_values.weights[c] += sum_lanes(grad_mixture * probability);
        grad_values.offsets[c] -= sum_lanes(low + high);
        grad_values.log_sharpness[c] +=
            sum_lanes(low * (residuals.lower - offset) + high * (residuals.upper - offset));
        grad_lower += low;
        grad_upper += high;
      }
      const V grad_log_scale = -(grad_lower * residuals.lower + grad_upper * residuals.upper);
      store(grad_heights[0] + row, grad_lower * sharpness);
      store(grad_heights[1] + row, grad_upper * sharpness);
      store(columns[0] + row, -(grad_lower + grad_upper) * sharpness);
      store(columns[1] + row, clamped == log_scale ? grad_log_scale : 0);
      store(columns[2] + row, grad_mixture * mass.value * (has_mass - mixture));
    }

    grad_outputs.set_zero();
    for (int64_t output = 0; output < output_count; ++output)
      for (int row = 0; row < row_count; ++row) grad_outputs[row][output] = columns[output][row];
    for (int end = 0; end < 2; ++end)
      for (int row = 0; row < row_count; ++row) {
        const auto [bin, offset] = intervals.positions[end][row];
        grad_values.heights[bin] += grad_heights[end][row];
        grad_values.slopes[bin] += grad_heights[end][row] * offset;
      }
  }

  // Adds the gradient of the head's parameters to `gradient`.
  void add_gradient(const HeadValues& grad_values, float* gradient) const {
    std::vector<float> grad_fractions(args_.bin_count);
    float grad_heights = 0;  // A slope is in the heights of its own bin and of all later ones.
    for (int64_t bin = args_.bin_count - 1; bin >= 0; --bin) {
      grad_heights += grad_values.heights[bin];
      grad_fractions[bin] = (grad_values.slopes[bin] + grad_heights) * get_free_span();
    }
    const float* weight = args_.weight;
    for (const auto& part : {backpropagate_softmax(bin_fractions_, grad_fractions),
                             backpropagate_softmax(values_.weights, grad_values.weights),
                             grad_values.offsets, grad_values.log_sharpness})
      for (const float grad : part)
        for (int64_t i = 0; i < args_.parameter_count; ++i) gradient[i] += grad * *weight++;
  }

 private:
  using V = Vec<float>;

  struct Sigmoid {
    Sigmoid() = default;  // at -inf
    explicit Sigmoid(V z) {
      const V power = exp_or_zero(minimum(z, -z)), greater = 1 / (1 + power);
      value = z > 0 ? greater : power * greater;
      complement = z > 0 ? power * greater : greater;
    }

    V value{}, complement = splat(1.0f);
  };

  struct Residuals {  // s (T - f) at the interval's ends, and their difference
    V lower, upper, difference;
  };

  struct Component {  // its probability of the interval, and its density at the two residuals
    V probability, lower_density, upper_density;
  };

  // σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b)), which does not cancel in either tail.
  Component evaluate_component(const Residuals& residuals, int64_t c) const {
    const float sharpness = std::exp(values_.log_sharpness[c]), offset = values_.offsets[c];
    const Sigmoid lower((residuals.lower - offset) * sharpness),
        upper((residuals.upper - offset) * sharpness);
    const V d = residuals.difference * sharpness;
    const V fraction = d < 0.02f ? d * (1 - d / 2 * (1 - d * (1 / 3.0f))) : 1 - exp_or_zero(-d);
    return {upper.value * lower.complement * fraction, lower.value * lower.complement * sharpness,
            upper.value * upper.complement * sharpness};
  }

  float get_free_span() const { return args_.span - args_.min_slope * args_.bin_count; }

  static float sum_lanes(V x) { return reduce_lanes(x, std::plus{}); }

  static std::vector<float> compute_softmax(const float* logits, int64_t count) {
    std::vector<float> result(logits, logits + count);
    const float greatest = std::ranges::max(result);
    float total = 0;
    for (float& entry : result) total += entry = std::exp(entry - greatest);
    for (float& entry : result) entry /= total;
    return result;
  }

  static std::vector<float> backpropagate_softmax(const std::vector<float>& softmax,
                                                  std::vector<float> grad) {
    const float mean = std::inner_product(grad.begin(), grad.end(), softmax.begin(), 0.0f);
    for (size_t i = 0; i < grad.size(); ++i) grad[i] = softmax[i] * (grad[i] - mean);
    return grad;
  }

  const HeadArgs& args_;
  HeadValues values_;
  std::vector<float> bin_fractions_;
};

}  // namespace cmtp2
