// Vector types, as wide as the instruction set that this file is compiled for.
// Every intrinsic is in this directory; the algorithms use GCC/Clang vector operators.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#if defined(__SANITIZE_ADDRESS__)  // Instrumenting the unrolled code would take many minutes.
#define CMTP2_LAMBDA
#else
#define CMTP2_LAMBDA __attribute__((always_inline))
#endif
#define CMTP2_INLINE inline CMTP2_LAMBDA

namespace cmtp2 {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisterCount = 32;
#else
constexpr int kRegisterCount = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

// The integer as wide as T, so that counts line up with the lanes they count.
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class V>
using Lane = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

template <class V>
constexpr int kWidth = sizeof(V) / sizeof(Lane<V>);

// Calls body(0) ... body(N - 1) with constants, which keeps small arrays in registers.
template <int N, class Body>
CMTP2_INLINE void unroll(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) CMTP2_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, N>{});
}

// Calls body(column_count), with a constant for 2 to 4 columns, where loop overhead would dominate.
// A binary outcome has two columns.
template <class Body>
CMTP2_INLINE void dispatch_column_count(int64_t column_count, Body&& body) {
  if (column_count == 2) body(std::integral_constant<int64_t, 2>{});
  else if (column_count == 3) body(std::integral_constant<int64_t, 3>{});
  else if (column_count == 4) body(std::integral_constant<int64_t, 4>{});
  else body(column_count);
}

// Calls body(first, lane_count) over n entries, with a constant for all but the last vector.
template <class T, class Body>
CMTP2_INLINE void for_each_vector(int64_t n, Body&& body) {
  int64_t first = 0;
  for (; first + kLanes<T> <= n; first += kLanes<T>) body(first, kLanes<T>);
  if (first < n) body(first, int(n % kLanes<T>));
}

template <class T>
CMTP2_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};
}

template <class T, int N = kLanes<T>>
CMTP2_INLINE Vec<T, N> iota() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Vec<T, N>{T(I)...};
  }(std::make_integer_sequence<int, N>{});
}

template <class T>
CMTP2_INLINE Vec<T> load(const T* source) {
  Vec<T> v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

template <class V>
CMTP2_INLINE void store(Lane<V>* destination, V v) {
  std::memcpy(destination, &v, sizeof v);
}

template <class V>
CMTP2_INLINE void add_to(Lane<V>* destination, V v) {
  store(destination, load(destination) + v);
}

// The first n lanes, and zeros after them. No memory past those lanes is touched.
template <class T>
CMTP2_INLINE Vec<T> load_partial(const T* source, int n) {
#if defined(__AVX512F__)
  return (Vec<T>)_mm512_maskz_loadu_epi32((1u << n * sizeof(T) / 4) - 1, source);
#elif defined(__AVX2__)
  const auto mask = iota<int32_t>() < int32_t(n * sizeof(T) / 4);
  return (Vec<T>)_mm256_maskload_epi32(reinterpret_cast<const int*>(source), (__m256i)mask);
#else
  if (n == kLanes<T>) return load(source);
  Vec<T> v{};
  unroll<kLanes<T> - 1>([&](int i) { v[i] = i < n ? source[i] : 0; });
  return v;
#endif
}

template <class V>
CMTP2_INLINE void store_partial(Lane<V>* destination, V v, int n) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi32(destination, (1u << n * sizeof(*destination) / 4) - 1, (__m512i)v);
#else
  if (n == kWidth<V>) return store(destination, v);
  unroll<kWidth<V> - 1>([&](int i) {
    if (i < n) destination[i] = v[i];
  });
#endif
}

// Bit i is set where lane i of a comparison's result is true.
template <class V>
CMTP2_INLINE unsigned to_bitmask(V mask) {
  [[maybe_unused]] constexpr bool is_32_bit = sizeof(Lane<V>) == 4;
#if defined(__AVX512F__)
  return is_32_bit ? _mm512_movepi32_mask((__m512i)mask) : _mm512_movepi64_mask((__m512i)mask);
#elif defined(__AVX2__)
  return is_32_bit ? _mm256_movemask_ps((__m256)mask) : _mm256_movemask_pd((__m256d)mask);
#elif defined(__SSE2__)
  return is_32_bit ? _mm_movemask_ps((__m128)mask) : _mm_movemask_pd((__m128d)mask);
#else
  unsigned bits = 0;
  unroll<kWidth<V>>([&](int i) { bits |= mask[i] & (1 << i); });
  return bits;
#endif
}

// Adds 1 to both counters in the lanes where x > y. A NaN counts nothing.
template <class V, class Counts>
CMTP2_INLINE void count_greater(V x, V y, Counts& first, Counts& second) {
#if defined(__AVX512F__)
  const __m512i minus_one = _mm512_set1_epi32(-1), a = (__m512i)first, b = (__m512i)second;
  if constexpr (sizeof(Lane<V>) == 4) {
    const __mmask16 is_greater = _mm512_cmp_ps_mask(x, y, _CMP_GT_OQ);
    first = (Counts)_mm512_mask_sub_epi32(a, is_greater, a, minus_one);
    second = (Counts)_mm512_mask_sub_epi32(b, is_greater, b, minus_one);
  } else {
    const __mmask8 is_greater = _mm512_cmp_pd_mask(x, y, _CMP_GT_OQ);
    first = (Counts)_mm512_mask_sub_epi64(a, is_greater, a, minus_one);
    second = (Counts)_mm512_mask_sub_epi64(b, is_greater, b, minus_one);
  }
#else
  const Counts is_greater = (Counts)(x > y);
  first -= is_greater;
  second -= is_greater;
#endif
}

template <class V>
CMTP2_INLINE V minimum(V x, V y) {
  return x < y ? x : y;
}

template <class V>
CMTP2_INLINE V maximum(V x, V y) {
  return x > y ? x : y;
}

// Lane i of the result is lane GetIndex{}(i) of the concatenation of x and y.
template <class V, class GetIndex>
CMTP2_INLINE V shuffle(V x, V y, GetIndex) {
  return [&]<int... I>(std::integer_sequence<int, I...>) CMTP2_LAMBDA {
#if defined(__clang__)
    return __builtin_shufflevector(x, y, GetIndex{}(I)...);
#else
    return __builtin_shuffle(x, y, Vec<Int<Lane<V>>>{GetIndex{}(I)...});
#endif
  }(std::make_integer_sequence<int, kWidth<V>>{});
}

template <int Xor, class V>
CMTP2_INLINE V swap_lanes(V x) {
  return shuffle(x, x, [](int i) { return i ^ Xor; });
}

// Takes y in the lanes whose index has Bit set, and x in the others.
template <int Bit, class V>
CMTP2_INLINE V blend(V x, V y) {
  return shuffle(x, y, [](int i) { return i & Bit ? i + kWidth<V> : i; });
}

template <class V, class Combine, int Step = kWidth<V> / 2>
CMTP2_INLINE Lane<V> reduce_lanes(V x, Combine combine) {
  if constexpr (Step == 0) return x[0];
  else return reduce_lanes<V, Combine, Step / 2>(combine(x, swap_lanes<Step>(x)), combine);
}

// Transposes a square tile, by exchanging one bit of the row and lane indices at a time. Within
// 16 bytes it interleaves instead, which is one instruction on every CPU.
template <class V, int Bit = kWidth<V> / 2, int G = 16 / sizeof(Lane<V>)>
CMTP2_INLINE void transpose(V* tile) {
  constexpr int W = kWidth<V>;
  unroll<W>([&](int row) CMTP2_LAMBDA {
    if (row & Bit) return;
    const V x = tile[row], y = tile[row + Bit];
    if constexpr (Bit >= G) {
      tile[row] = shuffle(x, y, [](int i) { return i & Bit ? W + i - Bit : i; });
      tile[row + Bit] = shuffle(x, y, [](int i) { return i & Bit ? W + i : i + Bit; });
    } else {
      tile[row] = shuffle(x, y, [](int i) { return i % 2 * W + i / G * G + i % G / 2; });
      tile[row + Bit] =
          shuffle(x, y, [](int i) { return i % 2 * W + i / G * G + (i % G + G) / 2; });
    }
  });
  if constexpr (Bit > 1) transpose<V, Bit / 2>(tile);
}

CMTP2_INLINE Vec<uint32_t> zero_extend(Vec<uint16_t, kLanes<uint32_t>> v) {
#if defined(__AVX512F__)
  return (Vec<uint32_t>)_mm512_cvtepu16_epi32((__m256i)v);
#elif defined(__AVX2__)
  return (Vec<uint32_t>)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, Vec<uint32_t>);
#endif
}

// Converts one vector's worth of lanes to doubles. A vector of 32-bit lanes has two such parts.
template <int Part, class V>
CMTP2_INLINE Vec<double> to_doubles(V v) {
  // GCC would take a plain conversion through memory.
  [[maybe_unused]] constexpr bool is_float = std::is_same_v<V, Vec<float>>;
  [[maybe_unused]] constexpr bool is_int32 = std::is_same_v<V, Vec<int32_t>>;
#if defined(__AVX512F__)
  if constexpr (is_float) return _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, Part));
  if constexpr (is_int32) return _mm512_cvtepi32_pd(_mm512_extracti32x8_epi32((__m512i)v, Part));
#elif defined(__AVX2__)
  if constexpr (is_float) return _mm256_cvtps_pd(_mm256_extractf128_ps(v, Part));
  if constexpr (is_int32) return _mm256_cvtepi32_pd(_mm256_extracti128_si256((__m256i)v, Part));
#endif
  if constexpr (kWidth<V> == kLanes<double>) return __builtin_convertvector(v, Vec<double>);
  Vec<double> wide{};
  unroll<kLanes<double>>([&](int i) CMTP2_LAMBDA { wide[i] = v[Part * kLanes<double> + i]; });
  return wide;
}

}  // namespace cmtp2
