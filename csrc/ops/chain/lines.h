// Working copies of chains, with the rows sorted by `a`, and counts in the same layout.
#pragma once

#include <span>

#include "ops/chain/row_order.h"
#include "ops/penalty/entries.h"
#include "ops/penalty/sums.h"
#include "runtime/strided.h"

namespace cmtp2 {

// The input of every counting method.
struct ChainBatch {
  const ChainArgs& args;
  const RowOrders& orders;
  ParallelContext& context;
  int64_t row_count, column_count;
};

// A line is one column of a chain if is_by_column, and otherwise one row. Columns of several chains
// may be interleaved: index i of chain c is then at i * interleaved_count + c. Every line is padded
// with a vector of copies of its last entry. A skipped entry becomes NaN, which is never counted.
template <class T>
class ChainLines {
 public:
  static constexpr int W = kLanes<T>;

  ChainLines(const ChainBatch& batch, bool is_by_column, int64_t max_interleaved_count)
      : batch_(batch),
        is_by_column_(is_by_column),
        line_count_(is_by_column ? batch.column_count : batch.row_count),
        pitch_(compute_pitch(is_by_column ? batch.row_count * max_interleaved_count
                                          : batch.column_count)),
        counts_(line_count_ * pitch_),
        sources_(batch.row_count * max_interleaved_count + W) {}

  int64_t get_line_count() const { return line_count_; }
  int64_t length() const { return length_; }
  int64_t pitch() const { return pitch_; }
  bool has_counts() const { return has_counts_; }
  bool has_mask() const { return has_mask_; }
  bool is_invalid(int64_t c) const { return invalid_chain_bits_ >> c & 1; }
  Int<T>* counts(int64_t line) const { return &counts_[line * pitch_]; }
  T* entries(int64_t line) const {
    return line < external_line_count_ ? external_ + line * pitch_
                                       : &entries_[(line - external_line_count_) * pitch_];
  }

  // Copies chains into the lines. As many lines as fit are stored in external_memory, which
  // write_grad overwrites later. Without it, all lines are pitch() apart. Returns whether the row
  // order differs from that of the previous call.
  bool read(int64_t first_chain, int64_t interleaved_count, std::span<T> external_memory = {}) {
    first_chain_ = first_chain;
    has_counts_ = false;
    length_ = is_by_column_ ? batch_.row_count * interleaved_count : batch_.column_count;
    const bool is_order_changed =
        !batch_.orders.is_shared() || interleaved_count != interleaved_count_;
    if (is_order_changed) find_sources(interleaved_count);
    assign_storage(external_memory);
    const EntryStatistics<T> statistics = is_by_column_ ? read_columns() : read_rows();
    has_mask_ = statistics.has_mask();
    invalid_chain_bits_ = 0;
    if (statistics.has_out_of_range_entry()) mark_out_of_range_entries();
    for (int64_t line = 0, line_count = line_count_, length = length_; line < line_count; ++line) {
      T* const end = entries(line) + length;
      store(end, splat(end[-1]));
    }
    return is_order_changed;
  }

  // Must precede any count. It is lazy, so that a chain with no violation skips the zero fill.
  void initialize_counts() {
    if (std::exchange(has_counts_, true)) return;
    const int64_t size = line_count_ * pitch_, chunk_size = 1 << 16;
    batch_.context.serial_for(ceil_div(size, chunk_size), chunk_size, [&](int64_t i) {
      std::fill_n(&counts_[i * chunk_size], std::min(chunk_size, size - i * chunk_size), 0);
    });
  }

  // Returns the sum of the violations of one chain that is not interleaved.
  double sum_violations() const {
    if (!has_counts_) return 0;
    ViolationSum<T> sum;
    for_each_line([&](int64_t line) CMTP2_LAMBDA {
      const T* const source = entries(line);
      for (int64_t i = 0; i < length_; i += W) sum.add(load(counts(line) + i), load(source + i));
    });
    return sum.total();
  }

  // `grad` is the gradient of the whole batch.
  void write_grad(T* grad) const {
    const int64_t column_count = batch_.column_count, pitch = pitch_;
    if (!has_counts_) {
      std::fill_n(grad + first_chain_ * batch_.row_count * column_count, line_count_ * length_, 0);
      return;
    }
    const T scale = T(batch_.args.scale);
    const auto get_grad_row = [&](int64_t index) CMTP2_LAMBDA {
      return grad + get_offset(index, batch_.row_count * column_count, column_count);
    };
    if (!is_by_column_)
      return for_each_line([&](int64_t line) {
        T* const destination = get_grad_row(line);
        for_each_vector<T>(column_count,
                           [=, source = counts(line)](int64_t k, int lane_count) CMTP2_LAMBDA {
          store_partial(destination + k, counts_to_grad(load(source + k), scale), lane_count);
        });
      });
    for_each_block([&](int64_t first, auto column_count) {
      T* destination[W];
      for (int r = 0; r < W; ++r) destination[r] = get_grad_row(first + r);
      const Int<T>* const source = counts(0) + first;
      const int64_t remaining_count = length_ - first;
      lanes_to_rows<T>(column_count, [=](int64_t k) CMTP2_LAMBDA {
        return counts_to_grad(load(source + k * pitch), scale);
      }, [&](int r, int64_t k, int n, Vec<T> row) CMTP2_LAMBDA {
        if (r < remaining_count) store_partial(destination[r] + k, row, n);
      });
    });
  }

 private:
  struct Source {
    int32_t chain, row;  // `chain` is relative to first_chain_.
  };

  // An odd number of vectors maps consecutive lines to different cache sets.
  static int64_t compute_pitch(int64_t length) { return ((ceil_div(length, W) + 1) | 1) * W; }

  template <class Body>
  CMTP2_INLINE void for_each_line(Body&& body) const {
    batch_.context.serial_for(line_count_, length_, body);
  }

  // Calls body(first index, column_count) for each vector of indices. Requires is_by_column_.
  template <class Body>
  CMTP2_INLINE void for_each_block(Body&& body) const {
    dispatch_column_count(line_count_, [&](auto column_count) {
      batch_.context.serial_for(ceil_div(length_, W), W * line_count_,
                                [&](int64_t block) { body(block * W, column_count); });
    });
  }

  CMTP2_INLINE int64_t get_offset(int64_t index, int64_t chain_stride, int64_t row_stride) const {
    return (first_chain_ + sources_[index].chain) * chain_stride + sources_[index].row * row_stride;
  }

  void find_sources(int64_t interleaved_count) {
    interleaved_count_ = interleaved_count;
    const int64_t row_count = batch_.row_count;
    Source* const sources = sources_.data();
    for (int32_t c = 0; c < interleaved_count; ++c) {
      const int32_t* const row_indices = batch_.orders[first_chain_ + c].row_indices;
      for (int64_t i = 0; i < row_count; ++i)
        sources[i * interleaved_count + c] = {c, row_indices[i]};
    }
    std::fill_n(&sources_[row_count * interleaved_count], W,
                sources_[row_count * interleaved_count - 1]);
  }

  void assign_storage(std::span<T> external_memory) {
    void* start = external_memory.data();
    size_t bytes = external_memory.size_bytes();
    external_ = static_cast<T*>(std::align(kVectorBytes, 1, start, bytes));
    external_line_count_ = external_ ? bytes / sizeof(T) / pitch_ : 0;
    entries_.reserve((line_count_ - external_line_count_) * pitch_);
  }

  void mark_out_of_range_entries() {
    for_each_line([&](int64_t line) {
      T* const source = entries(line);
      for (int64_t i = 0; i < length_; ++i) {
        if (batch_.args.skip_inf && source[i] == kInfinity<T>)
          source[i] = kNaN<T>, has_mask_ = true;
        else if (is_invalid_entry(source[i], batch_.args.limits))
          invalid_chain_bits_ |= 1 << i % interleaved_count_;
      }
    });
  }

  EntryStatistics<T> read_columns() const {
    const StridedView log_cdf = batch_.args.log_cdf;
    EntryStatistics<T> total(batch_.args.limits);
    for_each_block([&](int64_t first, auto column_count) {
      int64_t offsets[W];
      for (int r = 0; r < W; ++r)
        offsets[r] = get_offset(first + r, log_cdf.chain_stride, log_cdf.row_stride);
      EntryStatistics<T> statistics = total;  // Local copies stay in registers.
      const int64_t pitch = pitch_, external_line_count = external_line_count_;
      T *const external = external_, *const owned = entries_.data();
      read_lanes<T>(log_cdf, offsets, column_count, [&](int64_t k, Vec<T> column) CMTP2_LAMBDA {
        statistics.add(column);
        store((k < external_line_count ? external + k * pitch
                                       : owned + (k - external_line_count) * pitch) +
                  first,
              column);
      });
      total = statistics;
    });
    return total;
  }

  EntryStatistics<T> read_rows() const {
    const StridedView log_cdf = batch_.args.log_cdf;
    EntryStatistics<T> total(batch_.args.limits);
    for_each_line([&](int64_t line) {
      EntryStatistics<T> statistics = total;
      read_row<T>(log_cdf, get_offset(line, log_cdf.chain_stride, log_cdf.row_stride), length_,
                  [&, destination = entries(line)](int64_t k, Vec<T> part) CMTP2_LAMBDA {
        statistics.add(part);
        store(destination + k, part);
      });
      total = statistics;
    });
    return total;
  }

  const ChainBatch batch_;
  const bool is_by_column_;
  const int64_t line_count_, pitch_;
  int64_t first_chain_ = 0, interleaved_count_ = 0, length_ = 0, external_line_count_ = 0;
  bool has_mask_ = false, has_counts_ = false;
  unsigned invalid_chain_bits_ = 0;  // one bit for each interleaved chain
  T* external_ = nullptr;
  Buffer<T> entries_;
  Buffer<Int<T>> counts_;
  Buffer<Source> sources_;  // for each index of a column
};

}  // namespace cmtp2
