// Sorts 32-bit or 64-bit words. network.cpp has a diagram of the sorting network.
#pragma once

#include <bit>

#include "runtime/buffer.h"

namespace cmtp2 {

// A network for block_count blocks of block_size vectors, which start `block_size | 1` vectors
// apart.
template <class Word>
struct NetworkPlan {
  int64_t block_size = 0, block_count = 0;
  void (*sort)(Vec<Word>* words, int64_t block_count, Word* sorted) = nullptr;
};

template <class Word>
NetworkPlan<Word> plan_network(int64_t vector_count);
template <>
NetworkPlan<int32_t> plan_network(int64_t vector_count);
template <>
NetworkPlan<int64_t> plan_network(int64_t vector_count);

template <class Word>
class WordSorter {
 public:
  static constexpr int W = kLanes<Word>;
  // A word is kMinWord plus an unsigned number of kBits bits.
  static constexpr int kBits = sizeof(Word) == 4 ? 32 : 62;
  static constexpr Word kMinWord = Word(sizeof(Word) == 4 ? INT32_MIN : int64_t{1} << 52);

  // fill(i, destination) stores the vector of words from i on, and may run past n. The result
  // ascends and is followed by more than a vector of readable memory.
  template <class Fill>
  CMTP2_INLINE Word* sort(int64_t n, Fill&& fill) {
    constexpr Word kPadding = Word(kMinWord + (int64_t{1} << kBits) - 1);
    if (n != size_) resize(n);
    for (int64_t b = 0, i = 0, size = plan_.block_size; b < plan_.block_count; ++b) {
      Word* destination = reinterpret_cast<Word*>(&scratch_[b * (size | 1)]);
      for (const int64_t end = i + size * W; i < end; i += W, destination += W) {
        if (i < n) fill(i, destination);
        if (i + W > n)
          store(destination, iota<Word>() < Word(n - i) ? load(destination) : kPadding);
      }
    }
    plan_.sort(scratch_.data(), plan_.block_count, sorted_.data());
    return sorted_.data();
  }

 private:
  void resize(int64_t n) {
    plan_ = plan_network<Word>(ceil_div(n, W));
    scratch_.reserve((plan_.block_size | 1) * plan_.block_count);
    sorted_.reserve(plan_.block_size * plan_.block_count * W);
    size_ = n;
  }

  int64_t size_ = -1;
  NetworkPlan<Word> plan_;
  Buffer<Vec<Word>> scratch_;
  Buffer<Word> sorted_;
};

}  // namespace cmtp2
