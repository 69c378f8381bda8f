// A block of rows in the basis of nn/basis.py, in sparse form.
//
// A number's ramps are full up to its segment and 0 after it, so their weighted sum interpolates
// between two cumulative sums of their weights. The first layer's weights are therefore stored as a
// *table*, whose rows are:
//
//   one for each number                  the weight of its asinh
//   ramp_count + 1 for each number       the sum of its ramps at each knot, from 0
//   one for each remaining input         the weight of a flag for missing, or of a category's level
#pragma once

#include "ops/network/interface.h"
#include "ops/network/matrix.h"
#include "simd/math.h"

namespace cmtp2 {

constexpr int kBlockRows = 64;

inline int64_t count_table_rows(const BackboneArgs& args) {
  return args.input_count + args.number_count;
}

// Calls body(input, table_row, ramp_height), in descending order if `is_reversed`. ramp_height is
// negative unless the input is a ramp, whose row is that of the knot at which it ends.
template <class T, class Body>
CMTP2_INLINE void for_each_input(const BackboneArgs& args, bool is_reversed, Body&& body) {
  const int64_t number_count = args.number_count, ramp_total = number_count * args.ramp_count;
  for (int64_t i = 0; i < args.input_count; ++i) {
    const int64_t input = is_reversed ? args.input_count - 1 - i : i, ramp = input - number_count;
    if (ramp < 0 || ramp >= ramp_total) {
      body(input, ramp < 0 ? input : input + number_count, T(-1));
    } else {
      const bool has_width = static_cast<const T*>(args.ramp_gains)[ramp] > 0;
      body(input, input + ramp / args.ramp_count + 1, T(has_width ? args.ramp_height : 0));
    }
  }
}

template <class T>
class EncodedBlock {
 public:
  // A multiple of one table row: a flag, or the extrapolation beyond the knots.
  struct Term {
    int row;
    int64_t table_row;
    T factor;
  };

  // get_row(i) returns the features of the block's row i.
  template <class GetRow>
  EncodedBlock(const BackboneArgs& args, int row_count, GetRow&& get_row)
      : row_count(row_count),
        linear_terms(args.number_count, kBlockRows),
        fractions(args.number_count, kBlockRows),
        knot_rows(args.number_count, kBlockRows) {
    const T* rows[kBlockRows];
    for (int row = 0; row < row_count; ++row) rows[row] = get_row(row);
    for (int64_t number = 0; number < args.number_count; ++number)
      encode_number(args, number, rows);
    // Consecutive inputs of one feature are the levels 0, 1, 2, ... of its category.
    for (int64_t first = args.number_count * (2 + args.ramp_count), end; first < args.input_count;
         first = end) {
      for (end = first; end < args.input_count && args.sources[end] == args.sources[first];) ++end;
      for (int row = 0; row < row_count; ++row)
        if (const T code = rows[row][args.sources[first]];
            code >= 0 && code < T(end - first) && code == T(int64_t(code)))
          terms.push_back({row, first + args.number_count + int64_t(code), 1});
    }
  }

  int row_count;
  // Each is [number_count, kBlockRows]. A fraction of a segment is below 1, so that the
  // interpolation cannot round past the next knot.
  PaddedMatrix<T> linear_terms, fractions;
  PaddedMatrix<Int<T>> knot_rows;
  std::vector<Term> terms;

 private:
  void encode_number(const BackboneArgs& args, int64_t number, const T* const* rows) {
    using V = Vec<T>;
    constexpr T kMax = std::numeric_limits<T>::max();
    const int64_t ramp_count = args.ramp_count;
    const T centre = static_cast<const T*>(args.centres)[number],
            gain = static_cast<const T*>(args.gains)[number];
    const T* const knots = static_cast<const T*>(args.knots) + number * (ramp_count + 1);
    const T* const ramp_gains = static_cast<const T*>(args.ramp_gains) + number * ramp_count;
    const int64_t first_knot_row = args.number_count + number * (ramp_count + 1);

    T scores[kBlockRows] = {};
    for (int row = 0; row < row_count; ++row) {
      const T value = rows[row][args.sources[number]];
      if (value == value) scores[row] = value - centre;
      else terms.push_back({row, args.number_count * (2 + ramp_count) + number, 1});
    }
    for (int row = 0; row < row_count; row += kLanes<T>) {
      const V score =
          clamp(clamp(load(scores + row), -kMax, kMax) * gain, -args.max_score, args.max_score);
      store(scores + row, score);
      const V magnitude = log(maximum(score, -score) + square_root(score * score + 1));
      store(linear_terms[number] + row, score < 0 ? -magnitude : magnitude);

      V start = splat(knots[0]), ramp_gain = splat(ramp_gains[0]);
      Vec<Int<T>> knot_row = splat(Int<T>(first_knot_row));
      for (int64_t k = 1; k < ramp_count; ++k) {
        const auto is_past = score > knots[k];
        start = is_past ? splat(knots[k]) : start;
        ramp_gain = is_past ? splat(ramp_gains[k]) : ramp_gain;
        knot_row -= is_past;
      }
      const V fraction = maximum((score - start) * ramp_gain / T(args.ramp_height), V{});
      store(fractions[number] + row, fraction >= 1 ? 0 : fraction);
      store(knot_rows[number] + row, knot_row - (fraction >= 1));
    }
    const T low = knots[0], high = knots[ramp_count];
    for (int row = 0; row < row_count; ++row)
      if (const T excess = scores[row] - std::min(std::max(scores[row], low), high); excess != 0)
        terms.push_back(
            {row, first_knot_row + ramp_count, std::asinh(excess / std::max(high - low, T(1)))});
  }
};

}  // namespace cmtp2
