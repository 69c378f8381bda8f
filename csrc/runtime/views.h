// Non-owning views of tensor memory.
#pragma once

#include <cstdint>

namespace cmtp2 {

enum class Dtype { kFloat, kDouble, kBFloat16, kFloat16, kInt8, kInt16, kInt32, kInt64 };

// A tensor of up to three axes. An axis that it lacks has a stride of 0.
struct StridedView {
  const void* data;
  Dtype dtype;
  int64_t chain_stride, row_stride, column_stride;
};

struct DenseView {
  void* data;
  Dtype dtype;
};

struct Matrix {
  StridedView view;
  int64_t row_count, column_count;
};

}  // namespace cmtp2
