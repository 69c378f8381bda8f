// The backward pass of forward.h, in float32.
#pragma once

#include "ops/network/forward.h"

namespace cmtp2 {

class MemberGradient {
 public:
  explicit MemberGradient(const BackboneArgs& args)
      : args_(args),
        grad_layers_(args),
        grad_activations_(args),
        second_transposed_(args.width, args.width),
        last_transposed_(args.output_count, args.width) {}

  void reset(const Layers<float>& layers) {
    for (Layer<float>* layer : {&grad_layers_.first, &grad_layers_.second, &grad_layers_.last}) {
      layer->weight.set_zero();
      layer->bias.set_zero();
    }
    transpose_weight(layers.second, args_.width, second_transposed_);
    transpose_weight(layers.last, args_.output_count, last_transposed_);
  }

  // The caller writes the gradient of a block's outputs here, with zeros in the padding.
  PaddedMatrix<float>& grad_outputs() { return grad_activations_.last; }

  void add_block(const EncodedBlock<float>& block, const Activations<float>& activations) {
    auto& [grad_first, grad_second, grad_last] = grad_activations_;
    const int row_count = block.row_count;
    const int64_t width = args_.width, output_count = args_.output_count;
    for (int64_t output = 0; output < output_count; ++output)
      for (int row = 0; row < row_count; ++row)
        grad_last[row][output] *= static_cast<const float*>(args_.output_scales)[output];
    backpropagate(activations.second, last_transposed_, grad_last, row_count, output_count,
                  grad_layers_.last, grad_second);
    backpropagate(activations.first, second_transposed_, grad_second, row_count, width,
                  grad_layers_.second, grad_first);
    for (int64_t output = 0; output < output_count; ++output)
      for (int row = 0; row < row_count; ++row)
        grad_first[row][width + output] = grad_last[row][output];
    add_to_table(block, grad_first);
  }

  // Writes the gradient of the member's stored parameters.
  void write(int64_t member, float* gradient) {
    const ParameterLayout layout(args_);
    const Layer<float>* const sources[] = {&grad_layers_.first, &grad_layers_.second,
                                           &grad_layers_.last};
    for (int index = 0; index < 3; ++index) {
      const LayerShape& shape = layout.layers[index];
      std::copy_n(sources[index]->bias[0], shape.output_count,
                  gradient + shape.bias + member * shape.output_count);
      for (int64_t input = 0; index > 0 && input < shape.input_count; ++input) {
        const float* const row = sources[index]->weight[input];
        for_each_weight<float>(
            args_, shape, member, input,
            [&](int64_t column, int n, int64_t offset, V, V factor)
                CMTP2_LAMBDA { store_partial(gradient + offset, load(row + column) * factor, n); });
      }
    }

    const PaddedMatrix<float>& table = grad_layers_.first.weight;
    const float* const grad_bias = grad_layers_.first.bias[0];
    float* const grad_emphasis = gradient + layout.emphasis + member * args_.feature_count;
    std::fill_n(grad_emphasis, args_.feature_count, 0.0f);
    // A ramp's weight is in the rows of all later knots, so their gradients are summed backward.
    for_each_input<float>(args_, true,
                          [&](int64_t input, int64_t table_row, float height) CMTP2_LAMBDA {
      const float emphasis = get_emphasis<float>(args_, layout, member, input),
                  mean = static_cast<const float*>(args_.means)[input];
      float* const row = table[table_row];
      const int64_t stride = table.stride();
      V sum{};
      for_each_weight<float>(args_, layout.layers[0], member, input,
                             [&](int64_t column, int n, int64_t offset, V weight, V factor)
                                 CMTP2_LAMBDA {
        V grad = load(row + column);
        if (height >= 0) add_to(row - stride + column, std::exchange(grad, grad * height));
        grad = (grad - mean * load(grad_bias + column)) * factor;
        store_partial(gradient + offset, grad * (emphasis * emphasis), n);
        sum += grad * weight;
      });
      grad_emphasis[args_.sources[input]] += emphasis * reduce_lanes(sum, std::plus{});
    });
  }

 private:
  using V = Vec<float>;

  void transpose_weight(const Layer<float>& layer, int64_t output_count,
                        PaddedMatrix<float>& result) const {
    constexpr int W = kLanes<float>;
    for (int64_t input = 0; input < args_.width; input += W)
      for (int64_t output = 0; output < output_count; output += W) {
        V tile[W];
        unroll<W>([&](int i) CMTP2_LAMBDA {
          tile[i] = input + i < args_.width ? load(layer.weight[input + i] + output) : V{};
        });
        transpose(tile);
        unroll<W>([&](int i) CMTP2_LAMBDA {
          if (output + i < output_count) store(result[output + i] + input, tile[i]);
        });
      }
  }

  static void add_rows(const PaddedMatrix<float>& source, int row_count, float* result) {
    for_each_column(source, [&](int64_t column) CMTP2_LAMBDA {
      V sum{};
      for (int row = 0; row < row_count; ++row) sum += load(source[row] + column);
      add_to(result + column, sum);
    });
  }

  // Through a dense layer, and through the relu that gave its input.
  void backpropagate(const PaddedMatrix<float>& input, const PaddedMatrix<float>& weight_transposed,
                     const PaddedMatrix<float>& grad_output, int row_count, int64_t output_count,
                     Layer<float>& grad_layer, PaddedMatrix<float>& grad_input) const {
    add_product(input.view().transposed(), grad_output, grad_layer.weight, args_.width, row_count);
    add_rows(grad_output, row_count, grad_layer.bias[0]);
    grad_input.set_zero();
    add_product(grad_output.view(), weight_transposed, grad_input, row_count, output_count);
    const float* activation = input[0];
    for (float *grad = grad_input[0], *end = grad_input[row_count]; grad < end;
         grad += kLanes<float>, activation += kLanes<float>)
      store(grad, load(activation) > 0 ? load(grad) : 0);
  }

  void add_to_table(const EncodedBlock<float>& block, const PaddedMatrix<float>& grad_output) {
    const int row_count = block.row_count;
    const int64_t stride = grad_output.stride();
    float* const table = grad_layers_.first.weight[0];
    add_rows(grad_output, row_count, grad_layers_.first.bias[0]);
    add_product(block.linear_terms.view(), grad_output, grad_layers_.first.weight,
                args_.number_count, row_count);
    for (int64_t number = 0; number < args_.number_count; ++number) {
      const float* const fractions = block.fractions[number];
      const int32_t* const knot_rows = block.knot_rows[number];
      const float* source = grad_output[0];
      for (int row = 0; row < row_count; ++row, source += stride) {
        float* const knot = table + knot_rows[row] * stride;
        const V fraction = splat(fractions[row]), complement = 1 - fraction;
        for (int64_t column = 0; column < stride; column += kLanes<float>) {
          const V grad = load(source + column);
          store(knot + column, multiply_add(grad, complement, load(knot + column)));
          store(knot + stride + column, multiply_add(grad, fraction, load(knot + stride + column)));
        }
      }
    }
    for (const auto& term : block.terms)
      add_to_row(grad_layers_.first.weight, term.table_row, term.factor, grad_output[term.row]);
  }

  const BackboneArgs& args_;
  Layers<float> grad_layers_;
  Activations<float> grad_activations_;
  PaddedMatrix<float> second_transposed_, last_transposed_;
};

}  // namespace cmtp2
