// Counts the k <= l, or k < l, with u[k] > w[l]. The lanes are independent.
#pragma once

#include "runtime/buffer.h"

namespace cmtp2 {

template <class T>
class Triangle {
 public:
  using Counts = Vec<Int<T>>;

  // The methods take the size again, so that it can be a compile-time constant.
  explicit Triangle(int64_t size) : columns_(size), chunk_minima_(size / kChunkSize + 1) {}

  // Must precede each call of count.
  template <class GetW>
  CMTP2_INLINE void set_w(int64_t size, GetW&& get_w) const {
    Column* const columns = columns_.data();
    for (int64_t l = 0; l < size; ++l) columns[l] = {get_w(l), Counts{}};
  }
  CMTP2_INLINE Vec<T> w(int64_t l) const { return columns_[l].w; }

  // Calls emit(k, number of l with u[k] > w[l], number of j with u[j] > w[k]) for each k.
  template <bool WithDiagonal, class GetU, class Emit>
  CMTP2_INLINE void count(int64_t size, GetU&& get_u, Emit&& emit) const {
    Column* const columns = columns_.data();
    Vec<T>* const chunk_minima = chunk_minima_.data();
    for (int64_t chunk = 1, last = size - 1; chunk * kChunkSize <= last; ++chunk) {
      Vec<T> chunk_minimum = splat(kInfinity<T>);
      unroll<kChunkSize>([&](int l) CMTP2_LAMBDA {
        chunk_minimum = minimum(columns[std::min(chunk * kChunkSize + l, last)].w, chunk_minimum);
      });
      chunk_minima[chunk] = chunk_minimum;
    }
    count_tiles<kRegisterCount / 4, WithDiagonal>(columns, chunk_minima, 0, size, get_u, emit);
  }

 private:
  static constexpr int64_t kChunkSize = 16;

  struct Column {
    Vec<T> w;
    Counts count;
  };

  // Keeps N values of u and their counters in registers, and loops over the later w. The loop ends
  // at the last chunk whose minimum is below some u, which is early if few pairs are violated.
  template <int N, bool WithDiagonal, class GetU, class Emit>
  static CMTP2_INLINE void count_tiles(Column* columns, const Vec<T>* chunk_minima, int64_t first,
                                       int64_t size, GetU& get_u, Emit& emit) {
    for (; first + N <= size; first += N) {
      Vec<T> u[N];
      Counts counts[N] = {};
      Vec<T> max_u = splat(-kInfinity<T>);
      unroll<N>([&](int k) CMTP2_LAMBDA { max_u = maximum(u[k] = get_u(first + k), max_u); });
      const auto compare = [&](Column& column, auto row_count) CMTP2_LAMBDA {
        const Vec<T> w = column.w;
        Counts count = column.count;
        unroll<row_count>([&](int k) CMTP2_LAMBDA { count_greater(u[k], w, counts[k], count); });
        column.count = count;
      };
      unroll<N>([&](auto l) CMTP2_LAMBDA {
        compare(columns[first + l], std::integral_constant<int, l + WithDiagonal>{});
      });
      int64_t end = size;
      while (end > std::max(first + N, kChunkSize) &&
             !to_bitmask(max_u > chunk_minima[(end - 1) / kChunkSize]))
        end = (end - 1) / kChunkSize * kChunkSize;
      for (int64_t l = first + N; l < end; ++l)
        compare(columns[l], std::integral_constant<int, N>{});
      unroll<N>([&](int k) CMTP2_LAMBDA { emit(first + k, counts[k], columns[first + k].count); });
    }
    if constexpr (N > 1)
      count_tiles<N / 2, WithDiagonal>(columns, chunk_minima, first, size, get_u, emit);
  }

  Buffer<Column> columns_;
  Buffer<Vec<T>> chunk_minima_;  // of w, for every chunk but the first
};

}  // namespace cmtp2
