// Small matrices and their product.
#pragma once

#include "runtime/buffer.h"
#include "simd/arithmetic.h"

namespace cmtp2 {

// A matrix with any strides, which is read one entry at a time.
template <class T>
struct ScalarView {
  const T* data;
  int64_t row_stride, column_stride;

  ScalarView transposed() const { return {data, column_stride, row_stride}; }
};

// Each row is padded to whole vectors. The entries are uninitialized.
template <class T>
class PaddedMatrix {
 public:
  PaddedMatrix(int64_t row_count, int64_t column_count)
      : row_count_(row_count),
        stride_(round_up(column_count, kLanes<T>)),
        buffer_(row_count * stride_) {}

  int64_t stride() const { return stride_; }
  T* operator[](int64_t row) const { return buffer_.data() + row * stride_; }
  ScalarView<T> view() const { return {buffer_.data(), stride_, 1}; }
  void set_zero() { std::fill_n(buffer_.data(), row_count_ * stride_, T(0)); }

 private:
  int64_t row_count_, stride_;
  Buffer<T> buffer_;
};

// Calls body(column) for the first column of each vector in a row.
template <class T, class Body>
CMTP2_INLINE void for_each_column(const PaddedMatrix<T>& matrix, Body&& body) {
  for (int64_t column = 0, end = matrix.stride(); column < end; column += kLanes<T>) body(column);
}

// Adds a tile of the product to `result`, with its sums in registers.
template <int Rows, int Vectors, class T>
CMTP2_INLINE void add_product_tile(ScalarView<T> left, const T* right, int64_t right_stride,
                                   int64_t depth, T* result, int64_t result_stride) {
  Vec<T> sums[Rows * Vectors];
  const auto locate = [&](int i) CMTP2_LAMBDA {
    return result + i / Vectors * result_stride + i % Vectors * kLanes<T>;
  };
  unroll<Rows * Vectors>([&](int i) CMTP2_LAMBDA { sums[i] = load(locate(i)); });
  for (int64_t k = 0; k < depth; ++k, left.data += left.column_stride, right += right_stride)
    unroll<Rows * Vectors>([&](int i) CMTP2_LAMBDA {
      sums[i] = multiply_add(splat(left.data[i / Vectors * left.row_stride]),
                             load(right + i % Vectors * kLanes<T>), sums[i]);
    });
  unroll<Rows * Vectors>([&](int i) CMTP2_LAMBDA { store(locate(i), sums[i]); });
}

// Adds left[:row_count, :depth] @ right[:depth] to result[:row_count], from `column` on. Every
// entry is summed in ascending order of depth, so it does not depend on the other rows.
template <class T, int Vectors = kRegisterCount / 8>
[[gnu::noinline]] void add_product(ScalarView<T> left, const PaddedMatrix<T>& right,
                                   PaddedMatrix<T>& result, int64_t row_count, int64_t depth,
                                   int64_t column = 0) {
  constexpr int kTileRows = Vectors == 1 ? 8 : 4;  // Eight sums cover the latency of an addition.
  for (; column + Vectors * kLanes<T> <= right.stride(); column += Vectors * kLanes<T>) {
    int64_t row = 0;
    const auto add_tiles = [&]<int Rows>() CMTP2_LAMBDA {
      for (; row + Rows <= row_count; row += Rows)
        add_product_tile<Rows, Vectors, T>(
            {left.data + row * left.row_stride, left.row_stride, left.column_stride},
            right[0] + column, right.stride(), depth, result[row] + column, result.stride());
    };
    add_tiles.template operator()<kTileRows>();
    add_tiles.template operator()<1>();
  }
  if constexpr (Vectors > 1)
    add_product<T, Vectors - 1>(left, right, result, row_count, depth, column);
}

}  // namespace cmtp2
