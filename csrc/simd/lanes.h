// Transposes between rows in memory and vectors that hold one row in each lane.
#pragma once

#include <algorithm>

#include "simd/half.h"

namespace cmtp2 {

// Calls consume(k, vector) for each column k, where lane r of the vector is data[offsets[r] + k].
// Rows in half precision must fill a vector.
template <class Stored, class Consume>
CMTP2_INLINE void rows_to_lanes(const Stored* data, const int64_t* offsets, int64_t column_count,
                                Consume&& consume) {
  using T = Widened<Stored>;
  constexpr int W = kLanes<T>;
  const auto transpose_tile = [&](int64_t first, int begin, int end) CMTP2_LAMBDA {
    Vec<T> tile[W];
    unroll<W>([&](int r) CMTP2_LAMBDA {
      const Stored* const source = data + offsets[r] + first;
      if constexpr (kIsHalf<Stored>) tile[r] = load_widened(source);
      else tile[r] = end == W ? load(source) : load_partial(source, end);
    });
    transpose(tile);
    unroll<W>([&](int k) CMTP2_LAMBDA {
      if (k >= begin && k < end) consume(first + k, tile[k]);
    });
  };
  for (int64_t first = 0; first + W <= column_count; first += W) transpose_tile(first, 0, W);
  const int remainder = int(column_count % W);
  if (!remainder) return;
  if constexpr (kIsHalf<Stored>) transpose_tile(column_count - W, W - remainder, W);
  else transpose_tile(column_count - remainder, 0, remainder);
}

// The inverse: get(k) returns column k, and consume(r, first, n, vector) receives n entries of row
// r from column `first` on. The partial tile comes first and the rows come in order, so a caller
// with contiguous rows may store whole vectors: a later store overwrites the excess lanes.
template <class T, class Get, class Consume>
CMTP2_INLINE void lanes_to_rows(int64_t column_count, Get&& get, Consume&& consume) {
  constexpr int W = kLanes<T>;
  const auto transpose_tile = [&](int64_t first, int n) CMTP2_LAMBDA {
    Vec<T> tile[W];
    unroll<W>([&](int k) CMTP2_LAMBDA { tile[k] = k < n ? get(first + k) : Vec<T>{}; });
    transpose(tile);
    unroll<W>([&](int r) CMTP2_LAMBDA { consume(r, first, n, tile[r]); });
  };
  const int remainder = int(column_count % W);
  if (remainder) transpose_tile(column_count - remainder, remainder);
  for (int64_t first = 0; first + W <= column_count; first += W) transpose_tile(first, W);
}

}  // namespace cmtp2
