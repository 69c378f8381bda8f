// Floating-point operations that the vector operators lack.
#pragma once

#include <cmath>

#include "simd/vector.h"

namespace cmtp2 {

// x * y + z, with one rounding where the instruction set has that.
template <class V>
CMTP2_INLINE V multiply_add(V x, V y, V z) {
  [[maybe_unused]] constexpr bool is_float = sizeof(Lane<V>) == 4;
#if defined(__AVX512F__)
  if constexpr (is_float) return _mm512_fmadd_ps(x, y, z);
  else return _mm512_fmadd_pd(x, y, z);
#elif defined(__AVX2__)
  if constexpr (is_float) return _mm256_fmadd_ps(x, y, z);
  else return _mm256_fmadd_pd(x, y, z);
#else
  return x * y + z;
#endif
}

template <class V>
CMTP2_INLINE V square_root(V x) {
  [[maybe_unused]] constexpr bool is_float = sizeof(Lane<V>) == 4;
#if defined(__AVX512F__)
  if constexpr (is_float) return _mm512_sqrt_ps(x);
  else return _mm512_sqrt_pd(x);
#elif defined(__AVX2__)
  if constexpr (is_float) return _mm256_sqrt_ps(x);
  else return _mm256_sqrt_pd(x);
#else
  unroll<kWidth<V> >([&](int i) { x[i] = std::sqrt(x[i]); });
  return x;
#endif
}

template <class V>
CMTP2_INLINE V clamp(V x, Lane<V> low, Lane<V> high) {
  return minimum(maximum(x, splat(low)), splat(high));
}

// Treats subnormal numbers as 0 on this thread while it exists. On x86, a product with one takes
// over 100 cycles, and the moments of a parameter without gradient decay into them.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushToZero | kSubnormalsAreZero); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000, kSubnormalsAreZero = 0x40;
  const unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace cmtp2
