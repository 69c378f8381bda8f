// Iterates over the pairs first < second of n items, in the order of torch.triu_indices(n, n, 1).
#pragma once

#include <cmath>
#include <cstdint>

namespace cmtp2 {

struct PairIterator {
  static int64_t count_pairs(int64_t n) { return n * (n - 1) / 2; }

  // Counted from the end, the pairs fill rows of 1, 2, 3, ... The root is exact below 2^52.
  PairIterator(int64_t item_count, int64_t index) : n(item_count) {
    const int64_t from_end = count_pairs(n) - 1 - index;
    const auto length = int64_t((1 + std::sqrt(8.0 * from_end + 1)) / 2);
    first = n - 1 - length;
    second = n - 1 - (from_end - count_pairs(length));
  }

  // Returns true when it wraps around to the first pair.
  bool advance() {
    if (++second < n) return false;
    first = first + 2 < n ? first + 1 : 0;
    second = first + 1;
    return first == 0;
  }

  int64_t n, first, second;
};

}  // namespace cmtp2
