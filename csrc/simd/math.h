// exp and log of vectors, from the C library. glibc's libmvec has them for x86-64, under the names
// of the vector function ABI. Elsewhere they go one lane at a time.
#pragma once

#include <cmath>

#include "simd/vector.h"

namespace cmtp2 {

#if defined(__GLIBC__) && defined(__x86_64__)

#if defined(__AVX512F__)
#define CMTP2_FOR_FLOATS "_ZGVeN16v_"
#define CMTP2_FOR_DOUBLES "_ZGVeN8v_"
#elif defined(__AVX2__)
#define CMTP2_FOR_FLOATS "_ZGVdN8v_"
#define CMTP2_FOR_DOUBLES "_ZGVdN4v_"
#else
#define CMTP2_FOR_FLOATS "_ZGVbN4v_"
#define CMTP2_FOR_DOUBLES "_ZGVbN2v_"
#endif

#pragma GCC visibility push(default)
Vec<float> exp(Vec<float>) noexcept asm(CMTP2_FOR_FLOATS "expf");
Vec<float> log(Vec<float>) noexcept asm(CMTP2_FOR_FLOATS "logf");
Vec<double> exp(Vec<double>) noexcept asm(CMTP2_FOR_DOUBLES "exp");
Vec<double> log(Vec<double>) noexcept asm(CMTP2_FOR_DOUBLES "log");
#pragma GCC visibility pop

#else

template <class V>
V exp(V x) {
  unroll<kWidth<V> >([&](int i) { x[i] = std::exp(x[i]); });
  return x;
}

template <class V>
V log(V x) {
  unroll<kWidth<V> >([&](int i) { x[i] = std::log(x[i]); });
  return x;
}

#endif

// Avoids the library's slow path for results that underflow to 0.
template <class V>
CMTP2_INLINE V exp_or_zero(V x) {
  constexpr Lane<V> kUnderflow = sizeof(Lane<V>) == 4 ? -104 : -746;
  const V power = exp(x < kUnderflow ? 0 : x);
  return x < kUnderflow ? 0 : power;
}

}  // namespace cmtp2
