// One member of nn/monotone.py's MonotoneBackbone: its effective weights, and its forward pass.
//
// Every sum has a fixed order, and each of its terms is monotone along the directions. So the
// outputs are monotone after rounding too, and do not depend on the other rows.
#pragma once

#include "ops/network/encoding.h"

namespace cmtp2 {

template <class T>
struct Layer {
  Layer(int64_t row_count, int64_t output_count)
      : weight(row_count, output_count), bias(1, output_count) {}

  PaddedMatrix<T> weight, bias;
};

// The effective weights, or their gradient. The first layer's are the table of encoding.h.
template <class T>
struct Layers {
  explicit Layers(const BackboneArgs& args)
      : first(count_table_rows(args), args.width + args.output_count),
        second(args.width, args.width),
        last(args.width, args.output_count) {}

  Layer<T> first, second, last;
};

// The outputs of each layer for a block, or their gradient. The first has the direct outputs too.
template <class T>
struct Activations {
  explicit Activations(const BackboneArgs& args)
      : first(kBlockRows, args.width + args.output_count),
        second(kBlockRows, args.width),
        last(kBlockRows, args.output_count) {}

  PaddedMatrix<T> first, second, last;
};

// Calls body(column, lane_count, offset, weight, factor) along one input's stored weights, of which
// `offset` is the index in `parameters`. weight * factor has the sign that the two units require.
template <class T, class Body>
CMTP2_INLINE void for_each_weight(const BackboneArgs& args, const LayerShape& shape, int64_t member,
                                  int64_t input, Body&& body) {
  const T *const parameters = static_cast<const T*>(args.parameters), *const signs =
                                                                          static_cast<const T*>(
                                                                              args.signs);
  const T input_sign = signs[shape.input_signs + input], *output_signs = signs + shape.output_signs;
  const int64_t first = shape.weight + (member * shape.input_count + input) * shape.output_count;
  for_each_vector<T>(shape.output_count, [&](int64_t column, int n) CMTP2_LAMBDA {
    const Vec<T> weight = load_partial(parameters + first + column, n),
                 sign = load_partial(output_signs + column, n) * input_sign;
    const Vec<T> factor = weight > 0 ? sign : weight < 0 ? -sign : 0;
    body(column, n, first + column, weight, input_sign == 0 ? splat(T(1)) : factor);
  });
}

// Returns the square root of the factor on all of a feature's weights.
template <class T>
T get_emphasis(const BackboneArgs& args, const ParameterLayout& layout, int64_t member,
               int64_t input) {
  const int64_t index = layout.emphasis + member * args.feature_count + args.sources[input];
  return static_cast<const T*>(args.parameters)[index] / 2 + 1;
}

template <class T>
void load_member(const BackboneArgs& args, int64_t member, Layers<T>& layers) {
  const ParameterLayout layout(args);
  Layer<T>* const targets[] = {&layers.first, &layers.second, &layers.last};
  for (int index = 0; index < 3; ++index) {
    const LayerShape& shape = layout.layers[index];
    targets[index]->bias.set_zero();
    std::copy_n(static_cast<const T*>(args.parameters) + shape.bias + member * shape.output_count,
                shape.output_count, targets[index]->bias[0]);
    for (int64_t input = 0; index > 0 && input < shape.input_count; ++input) {
      T* const row = targets[index]->weight[input];
      for_each_weight<T>(args, shape, member, input,
                         [&](int64_t column, int, int64_t, Vec<T> weight, Vec<T> factor)
                             CMTP2_LAMBDA { store(row + column, weight * factor); });
    }
  }

  const PaddedMatrix<T>& table = layers.first.weight;
  T* const bias = layers.first.bias[0];
  for (int64_t number = 0; number < args.number_count; ++number)
    std::fill_n(table[args.number_count + number * (args.ramp_count + 1)], table.stride(), T(0));
  for_each_input<T>(args, false, [&](int64_t input, int64_t table_row, T height) CMTP2_LAMBDA {
    const T emphasis = get_emphasis<T>(args, layout, member, input),
            mean = static_cast<const T*>(args.means)[input];
    T* const row = table[table_row];
    const int64_t stride = table.stride();
    for_each_weight<T>(args, layout.layers[0], member, input,
                       [&](int64_t column, int, int64_t, Vec<T> weight, Vec<T> factor)
                           CMTP2_LAMBDA {
      weight *= factor * (emphasis * emphasis);
      add_to(bias + column, weight * -mean);
      store(row + column, height < 0 ? weight : load(row - stride + column) + weight * height);
    });
  });
}

template <class T>
void fill_rows(PaddedMatrix<T>& matrix, int row_count, const T* source) {
  for (int row = 0; row < row_count; ++row)
    for_each_column(matrix, [&, target = matrix[row]](int64_t column)
                                CMTP2_LAMBDA { store(target + column, load(source + column)); });
}

template <class T>
void apply_relu(PaddedMatrix<T>& matrix, int row_count) {
  for (T *entry = matrix[0], *end = matrix[row_count]; entry < end; entry += kLanes<T>)
    store(entry, maximum(load(entry), Vec<T>{}));
}

// Adds factor * source to a row of `matrix`.
template <class T>
CMTP2_INLINE void add_to_row(PaddedMatrix<T>& matrix, int64_t row, T factor, const T* source) {
  for_each_column(matrix, [&, target = matrix[row]](int64_t column) CMTP2_LAMBDA {
    add_to(target + column, factor * load(source + column));
  });
}

template <class T>
void apply_table(const BackboneArgs& args, const EncodedBlock<T>& block, const Layer<T>& layer,
                 PaddedMatrix<T>& result) {
  const int row_count = block.row_count;
  const int64_t stride = result.stride();
  const T* const table = layer.weight[0];
  fill_rows(result, row_count, layer.bias[0]);
  add_product(block.linear_terms.view().transposed(), layer.weight, result, row_count,
              args.number_count);
  for (int64_t number = 0; number < args.number_count; ++number) {
    const T* const fractions = block.fractions[number];
    const Int<T>* const knot_rows = block.knot_rows[number];
    T* target = result[0];
    for (int row = 0; row < row_count; ++row, target += stride) {
      const T* const knot = table + knot_rows[row] * stride;
      const Vec<T> fraction = splat(fractions[row]);
      for (int64_t column = 0; column < stride; column += kLanes<T>) {
        const Vec<T> low = load(knot + column);
        add_to(target + column, multiply_add(fraction, load(knot + stride + column) - low, low));
      }
    }
  }
  for (const auto& term : block.terms)
    add_to_row(result, term.row, term.factor, layer.weight[term.table_row]);
}

// Leaves the head's input in activations.last.
template <class T>
void run_forward(const BackboneArgs& args, const EncodedBlock<T>& block, const Layers<T>& layers,
                 Activations<T>& activations) {
  auto& [first, second, last] = activations;
  const int row_count = block.row_count;
  apply_table(args, block, layers.first, first);
  fill_rows(last, row_count, layers.last.bias[0]);
  for (int row = 0; row < row_count; ++row)
    for (int64_t output = 0; output < args.output_count; ++output)
      last[row][output] += first[row][args.width + output];
  apply_relu(first, row_count);
  fill_rows(second, row_count, layers.second.bias[0]);
  add_product(first.view(), layers.second.weight, second, row_count, args.width);
  apply_relu(second, row_count);
  add_product(second.view(), layers.last.weight, last, row_count, args.width);
  for (int64_t output = 0; output < args.output_count; ++output) {
    const T scale = static_cast<const T*>(args.output_scales)[output],
            offset = static_cast<const T*>(args.output_offsets)[output];
    for (int row = 0; row < row_count; ++row)
      last[row][output] = last[row][output] * scale + offset;
  }
}

inline double estimate_forward_cycles(const BackboneArgs& args) {
  return double(args.width) * double(args.width + 8 * args.feature_count) / 16;  // for one row
}

}  // namespace cmtp2
