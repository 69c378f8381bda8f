// A bitonic sorting network for 32-bit or 64-bit words, of any length.
//
// A comparator links two o's, and puts the lesser word in the upper position. Two sorted runs
// become one in two steps. `join` compares each word with its mirror image in the other run. That
// leaves the lesser half above the greater, and each half bitonic: it rises and then falls, or the
// reverse. `merge` sorts a bitonic run, by comparing across its halves and then merging each of
// them.
//
//                 join               merge
//          0 --o------------------o------o-----
//   sorted 1 --|--o---------------|--o---o-----
//   run    2 --|--|--o------------o--|------o--
//          3 --|--|--|--o------------o------o--
//          4 --|--|--|--o---------o------o-----
//   sorted 5 --|--|--o------------|--o---o-----
//   run    6 --|--o---------------o--|------o--
//          7 --o---------------------o------o--
//
// The words fill R vectors, and their indices run down the lanes. With 4 vectors of 4 lanes:
//
//                 lane 0   1   2   3
//       vector 0       0   4   8  12      1. Sort each lane. A comparator is a minimum and a
//       vector 1       1   5   9  13         maximum of two whole vectors, with no shuffle.
//       vector 2       2   6  10  14      2. Join lanes 0|1 and 2|3, then 01|23. Only these
//       vector 3       3   7  11  15         steps need a shuffle.
//                                         3. Transpose, so that the indices run along memory.
//
// R is a block size times a power of two. Block sizes such as 18 and 20 keep the padding small: a
// bitonic run can be split into any number of equal parts, by sorting across the parts.
#include "sort/network.h"

#include "simd/lanes.h"

namespace cmtp2 {
namespace {

constexpr int kRadix = kRegisterCount / 2;  // vectors that one pass over memory keeps in registers

// Only AVX-512 has a minimum of 64-bit integers. Elsewhere those words are compared as doubles,
// so they must be the bits of positive, normal ones.
template <class Words>
CMTP2_INLINE void compare_exchange(Words& low, Words& high) {
  using Compared =
      std::conditional_t<sizeof(Lane<Words>) == 8 && kVectorBytes != 64, Vec<double>, Words>;
  const auto x = (Compared)low, y = (Compared)high;
  low = (Words)minimum(x, y);
  high = (Words)maximum(x, y);
}

// The comparators of Batcher's odd-even merge sort.
template <int N>
constexpr auto kComparators = [] {
  struct {
    int size = 0, low[N * N] = {}, high[N * N] = {};
  } list;
  for (int run = 1; run < N; run *= 2)
    for (int gap = run; gap > 0; gap /= 2)
      for (int i = 0; i + gap < N; ++i)
        if (i / (2 * run) == (i + gap) / (2 * run) && ((i & gap) != 0) == (gap < run)) {
          list.low[list.size] = i;
          list.high[list.size++] = i + gap;
        }
  return list;
}();

template <int N, int Stride = 1, class Words>
CMTP2_INLINE void sort_registers(Words* v) {
  unroll<kComparators<N>.size>([&](auto c) CMTP2_LAMBDA {
    compare_exchange(v[kComparators<N>.low[c] * Stride], v[kComparators<N>.high[c] * Stride]);
  });
}

// Sorts N vectors that are bitonic in every lane.
template <int N, class Words>
CMTP2_INLINE void merge_registers(Words* v) {
  if constexpr (N > 1) {
    constexpr int part_count = N % 2 == 0 ? 2 : N % 3 == 0 ? 3 : N, size = N / part_count;
    unroll<size>([&](int i) CMTP2_LAMBDA { sort_registers<part_count, size>(v + i); });
    unroll<part_count>([&](int part) CMTP2_LAMBDA { merge_registers<size>(v + part * size); });
  }
}

template <int Bit, class Words>
CMTP2_INLINE Words merge_lanes(Words v) {
  if constexpr (Bit == 0) {
    return v;
  } else {
    Words other = swap_lanes<Bit>(v);
    compare_exchange(v, other);
    return merge_lanes<Bit / 2>(blend<Bit>(v, other));
  }
}

// Calls body with the largest power of two, as a constant, that is at most both MaxRadix and n.
template <int MaxRadix, class Body>
CMTP2_INLINE void dispatch_radix(int64_t n, Body&& body) {
  if constexpr (MaxRadix > 1)
    if (n < MaxRadix) return dispatch_radix<MaxRadix / 2>(n, body);
  body(std::integral_constant<int, MaxRadix>{});
}

template <class Word, int BlockSize>
struct Network {
  using Words = Vec<Word>;
  static constexpr int W = kLanes<Word>;
  // An odd distance between blocks spreads a pass's strided vectors over the cache's sets.
  static constexpr int kPitch = BlockSize | 1;

  template <int N, class Body>
  static CMTP2_INLINE void apply_in_registers(Words* v, int64_t stride, Body&& body) {
    Words registers[N];
    unroll<N>([&](int i) CMTP2_LAMBDA { registers[i] = v[i * stride]; });
    body(registers);
    unroll<N>([&](int i) CMTP2_LAMBDA { v[i * stride] = registers[i]; });
  }

  // Sorts run_count runs of block_count blocks each, which are bitonic in every lane.
  static void merge(Words* v, int64_t run_count, int64_t block_count) {
    for (; run_count > 0; --run_count, v += block_count * kPitch) {
      if (block_count == 1) {
        apply_in_registers<BlockSize>(
            v, 1, [](Words* registers) CMTP2_LAMBDA { merge_registers<BlockSize>(registers); });
        continue;
      }
      dispatch_radix<kRadix>(block_count, [&](auto radix) CMTP2_LAMBDA {
        const int64_t part = block_count / radix;
        for (int64_t b = 0; b < part; ++b)
#pragma GCC unroll 1
          for (int i = 0; i < BlockSize; ++i)
            apply_in_registers<radix>(v + b * kPitch + i, part * kPitch,
                                      [](Words* registers) CMTP2_LAMBDA {
              merge_registers<decltype(radix)::value>(registers);
            });
        merge(v, radix, part);
      });
    }
  }

  // Merges two sorted runs, starting with each word against its mirror image in the other.
  // With Bit = 0 they are `low` and `high`. Otherwise low == high, and they are the groups of
  // lanes on either side of that bit of the lane index.
  template <int Bit>
  static void join(Words* low, Words* high, int64_t block_count) {
    dispatch_radix<kRadix>(block_count, [&](auto radix) CMTP2_LAMBDA {
      constexpr int N = decltype(radix)::value;
      const int64_t part = block_count / N, stride = part * kPitch;
      const int64_t outer = Bit ? (part + 1) / 2 : part;
      const int inner = Bit && part == 1 ? (BlockSize + 1) / 2 : BlockSize;
      for (int64_t b = 0; b < outer; ++b)
#pragma GCC unroll 1
        for (int i = 0; i < inner; ++i) {
          Words* const up = low + b * kPitch + i;
          Words* const down = high + (part - 1 - b) * kPitch + (BlockSize - 1 - i);
          Words x[N], y[N];
          unroll<N>([&](int j) CMTP2_LAMBDA {
            Words current = up[j * stride], mirror = down[(N - 1 - j) * stride];
            if constexpr (Bit) mirror = swap_lanes<2 * Bit - 1>(mirror);
            compare_exchange(current, mirror);
            x[j] = merge_lanes<Bit / 2>(blend<Bit>(current, mirror));
            if constexpr (Bit) mirror = swap_lanes<2 * Bit - 1>(blend<Bit>(mirror, current));
            y[N - 1 - j] = merge_lanes<Bit / 2>(mirror);
          });
          merge_registers<N>(x);
          unroll<N>([&](int j) CMTP2_LAMBDA { up[j * stride] = x[j]; });
          merge_registers<N>(y);
          unroll<N>([&](int j) CMTP2_LAMBDA { down[j * stride] = y[j]; });
        }
      merge(low, N, part);
      if (!Bit) merge(high, N, part);
    });
  }

  static void sort_each_lane(Words* v, int64_t block_count) {
    if (block_count == 1)
      return apply_in_registers<BlockSize>(
          v, 1, [](Words* registers) CMTP2_LAMBDA { sort_registers<BlockSize>(registers); });
    Words* const high = v + block_count / 2 * kPitch;
    sort_each_lane(v, block_count / 2);
    sort_each_lane(high, block_count / 2);
    join<0>(v, high, block_count / 2);
  }

  static void sort(Words* v, int64_t block_count, Word* sorted) {
    sort_each_lane(v, block_count);
    unroll<std::countr_zero(unsigned(W))>([&](auto level) { join<1 << level>(v, v, block_count); });
    const int64_t depth = block_count * BlockSize;
    lanes_to_rows<Word>(depth, [&](uint32_t r) CMTP2_LAMBDA {
      return v[r + r / BlockSize * (kPitch - BlockSize)];
    }, [&](int lane, int64_t first, int, Words row) CMTP2_LAMBDA {
      store(sorted + lane * depth + first, row);
    });
  }
};

template <class Word, int... BlockSize>
NetworkPlan<Word> select_smallest_network(int64_t vector_count) {
  const int64_t block_count =
      std::bit_ceil(uint64_t(ceil_div(vector_count, std::max({BlockSize...}))));
  NetworkPlan<Word> plan;
  (void)((BlockSize * block_count >= vector_count &&
          (plan = {BlockSize, block_count, Network<Word, BlockSize>::sort}, true)) ||
         ...);
  return plan;
}

}  // namespace

template <>
NetworkPlan<int32_t> plan_network(int64_t vector_count) {
  return select_smallest_network<int32_t, 4, 6, 8, 9, 10, 12, 16, 18, 20, 24>(vector_count);
}

template <>
NetworkPlan<int64_t> plan_network(int64_t vector_count) {
  return select_smallest_network<int64_t, 16, 18, 20, 24>(vector_count);
}

}  // namespace cmtp2
