// Reading and writing memory that may hold half precision.
#pragma once

#include <algorithm>
#include <bit>

#include "simd/vector.h"

namespace cmtp2 {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <class Stored>
constexpr bool kIsHalf = sizeof(Stored) == 2;

template <class Stored>
using Widened = std::conditional_t<kIsHalf<Stored>, float, Stored>;

template <class Stored>
using Raw = std::conditional_t<kIsHalf<Stored>, uint16_t, Stored>;

template <class Stored>
using RawVec = Vec<Raw<Stored>, kLanes<Widened<Stored>>>;

template <class Stored>
CMTP2_INLINE Vec<Widened<Stored>> widen(RawVec<Stored> raw) {
  if constexpr (!kIsHalf<Stored>) {
    return raw;
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return (Vec<float>)(zero_extend(raw) << 16);
  } else {
    // Shifted into a float's fields, the exponent is too small by the difference of the two biases.
    const Vec<uint32_t> bits = zero_extend(raw), shifted = (bits & 0x7fff) << 13;
    const auto finite = (Vec<uint32_t>)((Vec<float>)shifted * 0x1p112f);
    return (Vec<float>)(((bits & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : finite) |
                        bits >> 15 << 31);
  }
}

// Rounds to nearest, ties to even. It has no branch, so a loop that calls it vectorizes.
template <class Stored>
CMTP2_INLINE Stored narrow(Widened<Stored> x) {
  if constexpr (!kIsHalf<Stored>) {
    return x;
  } else {
    const uint32_t bits = std::bit_cast<uint32_t>(x), magnitude = bits & 0x7fffffff;
    const auto shift_and_round = [](uint32_t y, int n) {
      return (y + (1 << (n - 1)) - 1 + (y >> n & 1)) >> n;
    };
    uint32_t rounded = shift_and_round(magnitude, 16);
    if constexpr (std::is_same_v<Stored, Float16>) {
      // The ulp of 0.5f is that of a float16 subnormal, so the addition does the rounding.
      const uint32_t subnormal =
          std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - (126 << 23);
      const uint32_t is_subnormal = -uint32_t(magnitude < (113 << 23));
      rounded = (subnormal & is_subnormal) |
                (std::min(shift_and_round(magnitude - (112 << 23), 13), 0x7c00u) & ~is_subnormal);
    }
    return Stored((magnitude > 0x7f800000 ? 0x7fff : rounded) | (bits >> 31 << 15));
  }
}

template <class Stored>
CMTP2_INLINE Vec<Widened<Stored>> load_widened(const Stored* source) {
  RawVec<Stored> raw;
  std::memcpy(&raw, source, sizeof raw);
  return widen<Stored>(raw);
}

// Lane r is entry(r).
template <class Stored, class Entry>
CMTP2_INLINE Vec<Widened<Stored>> gather_widened(Entry&& entry) {
  return [&]<int... R>(std::integer_sequence<int, R...>) CMTP2_LAMBDA {
    return widen<Stored>(RawVec<Stored>{Raw<Stored>(entry(R))...});
  }(std::make_integer_sequence<int, kLanes<Widened<Stored>>>{});
}

}  // namespace cmtp2
