// An exact, stable, descending argsort of floats or doubles.
//
// Each key is quantized by a monotone map until it fits in one word with its index, and the network
// sorts the words. Each run of colliding keys is then sorted exactly. Words have 32 bits while
// collisions are few, and otherwise 64, which hold any float. Long arrays are first partitioned
// into buckets, which leaves more bits for the keys. Short ones use a rank sort, in which each key
// counts its predecessors.
#pragma once

#include <numeric>

#include "sort/network.h"
#include "sort/quantize.h"

namespace cmtp2 {

// Indices in sorted order, each in the low bits of a word.
struct SortOrder {
  const int32_t* words;
  int32_t mask;
  int32_t operator[](int64_t rank) const { return words[rank] & mask; }

  void copy(int64_t n, int32_t* destination) const {
    for (int64_t rank = 0; rank < n; ++rank) destination[rank] = (*this)[rank];
  }
};

template <class T>
class Argsort {
 public:
  // The result is valid until the next call. `keys` must be padded as a Buffer is, and have no NaN.
  SortOrder operator()(const T* keys, int64_t n) {
    if (n <= kMaxRankSortLength) return sort_by_rank(keys, n);
    return n <= kMaxNarrowLength ? sort_by_network(keys, n) : sort_by_buckets(keys, n);
  }

 private:
  // Past this length, indices leave so few of 32 bits for the keys that too many collide.
  static constexpr int kMaxNarrowLength = 12288;
  static constexpr int kMaxRankSortLength = 6 * kLanes<double>;

  CMTP2_INLINE SortOrder sort_by_rank(const T* keys, int64_t n) {
    Int<T> rank[kMaxRankSortLength + kLanes<T>];
    for (Int<T> i = 0; i < n; i += kLanes<T>) {
      const Vec<T> current_keys = load(keys + i);
      const auto index = iota<Int<T>>() + i;
      Vec<Int<T>> predecessor_counts{};
      for (Int<T> j = 0; j < n; ++j)
        predecessor_counts -= (keys[j] > current_keys) | ((keys[j] == current_keys) & (j < index));
      store(rank + i, predecessor_counts);
    }
    for (int32_t i = 0; i < n; ++i) rank_sort_indices_[rank[i]] = i;
    return {rank_sort_indices_, -1};
  }

  SortOrder sort_by_network(const T* keys, int64_t n) {
    if (n <= kMaxRankSortLength) return sort_by_rank(keys, n);
    const int32_t mask = int32_t(std::bit_ceil(uint64_t(n)) - 1);
    int32_t* const indices = indices_.reserve(n);
    const KeyRange<T> range(keys, n);
    if (range.min_key == range.max_key) {
      std::iota(indices, indices + n, 0);
      return {indices, mask};
    }
    if (remaining_wide_calls_ > 0) {
      --remaining_wide_calls_;
    } else if (n <= kMaxNarrowLength) {
      if (const int32_t* words = sort(narrow_, keys, n, range, mask)) return {words, mask};
      // The next keys come from the same chain, and likely collide as often.
      remaining_wide_calls_ = 16;
    }
    std::copy_n(sort<int64_t>(wide_, keys, n, range, mask), n, indices);
    return {indices, mask};
  }

  // Partitions the keys into buckets by value, each of which is then sorted within the L1 cache.
  // kStreamCount slices of the array are interleaved, to break the dependency on one counter.
  SortOrder sort_by_buckets(const T* keys, int64_t n) {
    constexpr int kBits = 10, kBinCount = 1 << kBits, kBucketCapacity = 1024, kStreamCount = 4;
    const Quantizer<T> quantize(KeyRange<T>(keys, n), kBits, true);
    uint32_t* const bins = bins_.reserve(n);
    for (int64_t i = 0; i < n; i += kLanes<T>)
      store(bins + i, __builtin_convertvector(quantize(load(keys + i)), Vec<uint32_t, kLanes<T>>));
    const auto for_each_key = [stream_length = n / kStreamCount, n](auto&& body) CMTP2_LAMBDA {
      for (int64_t i = 0; i < stream_length; ++i)
        unroll<kStreamCount>([&](int stream)
                                 CMTP2_LAMBDA { body(stream * stream_length + i, stream); });
      for (int64_t i = kStreamCount * stream_length; i < n; ++i) body(i, kStreamCount - 1);
    };
    int32_t sizes[kBinCount][kStreamCount] = {};
    for_each_key([&](int64_t i, int stream) CMTP2_LAMBDA { ++sizes[bins[i]][stream]; });

    // Adjacent bins share a bucket, whose sizes overwrite those of the bins already read.
    uint16_t bin_to_bucket[kBinCount];
    int bucket_count = 1;
    for (int32_t bin = 0, filled = 0; bin < kBinCount; ++bin) {
      int32_t bin_sizes[kStreamCount], size = 0;
      for (int stream = 0; stream < kStreamCount; ++stream)
        size += bin_sizes[stream] = std::exchange(sizes[bin][stream], 0);
      if (filled > 0 && size > 0 && filled + size > kBucketCapacity) ++bucket_count, filled = 0;
      filled += size;
      bin_to_bucket[bin] = uint16_t(bucket_count - 1);
      for (int stream = 0; stream < kStreamCount; ++stream)
        sizes[bucket_count - 1][stream] += bin_sizes[stream];
    }
    auto& next = sizes;
    for (int32_t bucket = 0, start = 0; bucket < bucket_count; ++bucket)
      for (int32_t& size : sizes[bucket]) start += std::exchange(size, start);

    int32_t* const scattered = scattered_.reserve(n);
    T* const scattered_keys = scattered_keys_.reserve(n);
    for_each_key([&](int64_t i, int stream) CMTP2_LAMBDA {
      const int32_t index = next[bin_to_bucket[bins[i]]][stream]++;
      scattered[index] = int32_t(i);
      scattered_keys[index] = keys[i];
    });
    int32_t* const sorted = reinterpret_cast<int32_t*>(bins);
    for (int32_t bucket = 0, begin = 0; bucket < bucket_count;
         begin = next[bucket++][kStreamCount - 1]) {
      const int32_t size = next[bucket][kStreamCount - 1] - begin;
      const SortOrder order = sort_by_network(scattered_keys + begin, size);
      for (int32_t i = 0; i < size; ++i) sorted[begin + i] = scattered[begin + order[i]];
    }
    return {sorted, -1};
  }

  // Returns null if resolving the collisions of 32-bit words would cost more than a 64-bit sort.
  template <class Word>
  Word* sort(WordSorter<Word>& sorter, const T* keys, int64_t n, const KeyRange<T>& range,
             Word mask) {
    constexpr bool is_narrow = sizeof(Word) == 4;
    constexpr int W = kLanes<Word>, kStep = std::min(W, kLanes<T>);
    using Bits = Vec<std::make_unsigned_t<Word>, kStep>;
    const int index_bits = std::countr_one(uint64_t(mask));
    const Quantizer<T> quantize(range, sorter.kBits - index_bits, is_narrow);
    Bits index = iota<Lane<Bits>, kStep>() + Lane<Bits>(sorter.kMinWord);
    Word* const words = sorter.sort(n, [&](int64_t first, Word* destination) CMTP2_LAMBDA {
      for (int i = 0; i < W; i += kStep, index += kStep) {
        const auto all_quantized = quantize(load(keys + first + i));
        Vec<Lane<decltype(all_quantized)>, kStep> quantized;
        std::memcpy(&quantized, &all_quantized, sizeof quantized);
        store(destination + i,
              (Vec<Word, kStep>)((__builtin_convertvector(quantized, Bits) << index_bits) + index));
      }
    });
    if (quantize.is_lossless()) return words;

    // Listing the collisions first, without a branch, keeps this pass at vector speed.
    Collisions* const first = collisions_.reserve(n / W + 1);
    Collisions* last = first;
    for (int32_t i = 0; i < n; i += W) {
      const unsigned lane_mask = to_bitmask(((load(words + i) ^ load(words + i + 1)) & ~mask) == 0);
      *last = {i, lane_mask};
      last += lane_mask != 0;
    }

    const auto has_collision = [&](int64_t i) {
      return (words[i] ^ words[i + 1]) >> index_bits == 0;
    };
    int64_t budget = n * 64 / W;  // in cycles, roughly
    for (const Collisions* collision = first; collision < last; ++collision)
      for (unsigned lane_mask = collision->lane_mask; lane_mask; lane_mask &= lane_mask - 1) {
        int64_t begin = collision->first + std::countr_zero(lane_mask), end = begin + 2;
        budget -= 8;
        if (end > n) break;
        const Word x = words[begin], y = words[begin + 1];
        const bool is_inverted = keys[x & mask] < keys[y & mask];
        // Most runs are one pair, whose order is unpredictable, so the swap has no branch.
        const bool is_long_run =
            (begin > 0 && has_collision(begin - 1)) | (end < n && has_collision(end - 1));
        const Word change = (x ^ y) & -Word(is_inverted & !is_long_run);
        words[begin] = x ^ change;
        words[begin + 1] = y ^ change;
        if (!(is_inverted & is_long_run)) continue;
        while (begin > 0 && has_collision(begin - 1)) --begin;
        while (end < n && has_collision(end - 1)) ++end;
        budget -= 25 * (end - begin);
        if (is_narrow && budget < 0) return nullptr;
        sort_run(keys, words + begin, words + end, mask);
      }
    return words;
  }

  template <class Word>
  static void sort_run(const T* keys, Word* begin, Word* end, Word mask) {
    std::sort(begin, end, [=](Word i, Word j) {
      return keys[i & mask] != keys[j & mask] ? keys[i & mask] > keys[j & mask] : i < j;
    });
  }

  struct Collisions {
    int32_t first;
    unsigned lane_mask;
  };

  int remaining_wide_calls_ = 0;
  int32_t rank_sort_indices_[kMaxRankSortLength];
  WordSorter<int32_t> narrow_;
  WordSorter<int64_t> wide_;
  Buffer<int32_t> indices_, scattered_;
  Buffer<uint32_t> bins_;
  Buffer<T> scattered_keys_;
  Buffer<Collisions> collisions_;
};

}  // namespace cmtp2
