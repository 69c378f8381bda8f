// Monotone maps from floats or doubles to integers of a few bits.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>

#include "simd/vector.h"

namespace cmtp2 {

// Maps the bits of floats to integers in the same order. It is its own inverse.
template <class Bits>
CMTP2_INLINE Bits to_ordered_bits(Bits bits) {
  return bits < 0 ? bits ^ std::numeric_limits<Lane<Bits>>::max() : bits;
}

template <class T>
struct KeyRange {
  KeyRange(const T* keys, int64_t n) {  // n is at least kLanes<T>
    constexpr int W = kLanes<T>;
    Vec<T> low = load(keys + n - W), high = low;
    auto bits = (Vec<Int<T>>)low;
    for (int64_t i = 0; i + W < n; i += 2 * W) {
      const Vec<T> x = load(keys + i), y = load(keys + std::min(i + W, n - W));
      low = minimum(low, minimum(x, y));
      high = maximum(high, maximum(x, y));
      bits |= (Vec<Int<T>>)x | (Vec<Int<T>>)y;
    }
    min_key = reduce_lanes(low, minimum<Vec<T>>);
    max_key = reduce_lanes(high, maximum<Vec<T>>);
    trailing_zero_count = std::countr_zero(uint64_t(reduce_lanes(bits, std::bit_or{})));
  }

  T min_key, max_key;
  int trailing_zero_count;  // common to all keys, as when the input was bfloat16
};

// Maps the keys of a range to integers of `bits` bits, the largest key to 0.
template <class T>
class Quantizer {
 public:
  // Most bit patterns of a float are near zero. That suits keys of one sign, which often span many
  // binades. If is_linear, keys of both signs are first mapped into a single binade.
  Quantizer(const KeyRange<T>& range, int bits, bool is_linear) {
    const T scale = T(0.999) / (range.max_key - range.min_key);
    is_linear = is_linear && range.min_key < 0 && range.max_key > 0 && std::isnormal(scale);
    if (is_linear) {
      scale_ = scale;
      offset_ = T(1.0005) - range.min_key * scale;
    }
    max_bits_ = to_ascending_bits(splat(range.max_key))[0];
    const Unsigned span = max_bits_ - to_ascending_bits(splat(range.min_key))[0];
    shift_ = std::max(0, int(std::bit_width(span)) - bits);
    is_lossless_ = !is_linear && shift_ <= range.trailing_zero_count;
  }

  bool is_lossless() const { return is_lossless_; }

  CMTP2_INLINE auto operator()(Vec<T> keys) const {
    return (max_bits_ - to_ascending_bits(keys)) >> shift_;
  }

 private:
  using Unsigned = std::make_unsigned_t<Int<T>>;

  // Adding the offset, even 0, also turns -0.0 into the 0.0 that it must tie with.
  CMTP2_INLINE Vec<Unsigned> to_ascending_bits(Vec<T> keys) const {
    return (Vec<Unsigned>)to_ordered_bits((Vec<Int<T>>)(keys * scale_ + offset_));
  }

  T scale_ = 1, offset_ = 0;
  Unsigned max_bits_;
  int shift_;
  bool is_lossless_;
};

}  // namespace cmtp2
