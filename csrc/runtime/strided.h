// Reads a view without copying it, for any strides and floating-point dtype.
#pragma once

#include "runtime/views.h"
#include "simd/lanes.h"

namespace cmtp2 {

// Calls body with a 0 of the compute dtype.
template <class Body>
void dispatch_compute_dtype(Dtype dtype, Body&& body) {
  if (dtype == Dtype::kDouble) body(0.0);
  else body(0.0f);
}

// Calls body with the view's data as a typed pointer.
template <class T, class Body>
CMTP2_INLINE void dispatch_storage_dtype(const StridedView& view, Body&& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (view.dtype == Dtype::kBFloat16) return body(static_cast<const BFloat16*>(view.data));
    if (view.dtype == Dtype::kFloat16) return body(static_cast<const Float16*>(view.data));
  }
  body(static_cast<const T*>(view.data));
}

// Calls body with a typed pointer if the view has a count dtype, and returns whether it has.
template <class Body>
CMTP2_INLINE bool dispatch_count_dtype(const DenseView& counts, Body&& body) {
  if (counts.dtype == Dtype::kInt8) body(static_cast<int8_t*>(counts.data));
  else if (counts.dtype == Dtype::kInt16) body(static_cast<int16_t*>(counts.data));
  else if (counts.dtype == Dtype::kInt32) body(static_cast<int32_t*>(counts.data));
  else return false;
  return true;
}

// Calls consume(k, vector) for each column k, where lane r is from the row at offsets[r].
template <class T, class Consume>
CMTP2_INLINE void read_lanes(const StridedView& view, const int64_t* offsets, int64_t column_count,
                             Consume&& consume) {
  constexpr int W = kLanes<T>;
  const int64_t stride = view.column_stride;
  dispatch_storage_dtype<T>(view, [&]<class Stored>(const Stored* data) CMTP2_LAMBDA {
    if (stride == 1 && (!kIsHalf<Stored> || column_count >= W))
      return rows_to_lanes(data, offsets, column_count, consume);
    bool is_contiguous = true;  // across the lanes, as in a transposed matrix
    for (int r = 1; r < W; ++r) is_contiguous &= offsets[r] == offsets[0] + r;
    for (int64_t k = 0; k < column_count; ++k) {
      const Stored* const column = data + k * stride;
      consume(k, is_contiguous ? load_widened(column + offsets[0])
                               : gather_widened<Stored>([=](int r) { return column[offsets[r]]; }));
    }
  });
}

// Calls consume(k, vector) for each vector of one row. The last entry pads the last vector.
template <class T, class Consume>
CMTP2_INLINE void read_row(const StridedView& view, int64_t offset, int64_t column_count,
                           Consume&& consume) {
  const int64_t stride = view.column_stride;
  dispatch_storage_dtype<T>(view, [&]<class Stored>(const Stored* data) CMTP2_LAMBDA {
    const Stored* const row = data + offset;
    int64_t k = 0;
    if (stride == 1)
      for (; k + kLanes<T> <= column_count; k += kLanes<T>) consume(k, load_widened(row + k));
    for (; k < column_count; k += kLanes<T>)
      consume(k, gather_widened<Stored>(
                     [=](int r) { return row[std::min(k + r, column_count - 1) * stride]; }));
  });
}

// Computes the offsets of lane_count rows from `first` on. The other lanes repeat the last row.
template <int W>
CMTP2_INLINE void compute_row_offsets(const StridedView& view, int64_t first, int lane_count,
                                      int64_t (&offsets)[W]) {
  for (int r = 0; r < W; ++r) offsets[r] = (first + std::min(r, lane_count - 1)) * view.row_stride;
}

template <class T>
CMTP2_INLINE void prefetch(const T* data, int64_t first, int64_t n) {
  for (int64_t i = first; i < first + n; i += 64 / sizeof(T)) __builtin_prefetch(data + i, 0, 2);
}

// Prefetches n rows from `first` on, if they are contiguous.
template <class T>
CMTP2_INLINE void prefetch_rows(const StridedView& view, int64_t first, int64_t n,
                                int64_t column_count) {
  if (view.column_stride != 1 || view.row_stride != column_count) return;
  dispatch_storage_dtype<T>(view, [=](const auto* data) CMTP2_LAMBDA {
    prefetch(data, first * column_count, n * column_count);
  });
}

}  // namespace cmtp2
