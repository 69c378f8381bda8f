// Converts counts to a penalty and its gradient.
#pragma once

#include <functional>

#include "simd/vector.h"

namespace cmtp2 {

// Counts fit in 32 bits, and only AVX-512 converts 64-bit integers to floating point.
template <class T>
CMTP2_INLINE Vec<int32_t, kLanes<T>> to_int32(Vec<Int<T>> counts) {
  return __builtin_convertvector(counts, Vec<int32_t, kLanes<T>>);
}

// The sum of all violations is the sum of count * entry. It cancels heavily, so it uses doubles.
// Masks do not cancel: they are counted only on the right, all with one sign.
template <class T>
class ViolationSum {
 public:
  // An entry that is never counted may be -inf.
  CMTP2_INLINE void add(Vec<Int<T>> counts, Vec<T> entries) {
    const auto narrow_counts = to_int32<T>(counts);
    const Vec<T> counted = counts != 0 ? entries : 0;
    unroll<kParts>([&](auto part) CMTP2_LAMBDA {
      sums_[part] += to_doubles<part>(narrow_counts) * to_doubles<part>(counted);
    });
  }

  double total() const {
    return reduce_lanes(kParts == 2 ? sums_[0] + sums_[kParts - 1] : sums_[0], std::plus{});
  }

  void store_each_lane(double* destination) const {
    for (int part = 0; part < kParts; ++part)
      store(destination + part * kLanes<double>, sums_[part]);
  }

 private:
  static constexpr int kParts = sizeof(double) / sizeof(T);
  Vec<double> sums_[kParts] = {};
};

template <class T>
CMTP2_INLINE Vec<T> counts_to_grad(Vec<Int<T>> counts, T scale) {
  return __builtin_convertvector(to_int32<T>(counts), Vec<T>) * scale;
}

// Rounding may leave a sum of positive terms just below zero.
inline double compute_penalty(double violations, double scale, bool is_invalid) {
  if (is_invalid) return kNaN<double>;
  return violations < 0 ? 0 : violations * scale;
}

}  // namespace cmtp2
