// A Fenwick tree, which counts the added numbers that are below or above a given one.
#pragma once

#include <cstdint>
#include <vector>

namespace cmtp2 {

class FenwickTree {
 public:
  explicit FenwickTree(int32_t end) : counts_(end + 1) {}  // for numbers from 0 to end - 1

  void add(int32_t number) {
    ++total_;
    for (size_t i = number + 1; i < counts_.size(); i += i & -i) ++counts_[i];
  }

  int32_t count_below(int32_t number) const {
    int32_t count = 0;
    for (int32_t i = number; i > 0; i &= i - 1) count += counts_[i];
    return count;
  }

  int32_t count_above(int32_t number) const { return total_ - count_below(number + 1); }

 private:
  std::vector<int32_t> counts_;
  int32_t total_ = 0;
};

}  // namespace cmtp2
