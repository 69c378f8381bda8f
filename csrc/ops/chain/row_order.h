// Sorts each chain's rows by `a`.
#pragma once

#include <vector>

#include "ops/interface.h"
#include "runtime/parallel.h"
#include "sort/ties.h"

namespace cmtp2 {

struct RowOrder {
  const int32_t* row_indices;   // by ascending a
  const int32_t* group_starts;  // for each sorted index, the first index with the same a
  bool has_ties, has_nan;
};

class RowOrders {
 public:
  RowOrders(const ChainArgs& args, ParallelContext& context)
      : a_(args.a),
        row_count_(args.row_count),
        chain_step_(a_.row_stride != 0),
        flags_(chain_step_ ? args.chain_count : 1),
        row_indices_(flags_.size() * row_count_),
        group_starts_(flags_.size() * row_count_) {
    if (!a_.data) set_identity_order(0);
    else if (a_.dtype == Dtype::kFloat) sort_chains<float>(context);
    else if (a_.dtype == Dtype::kDouble) sort_chains<double>(context);
    else sort_chains<int64_t>(context);
  }

  bool is_shared() const { return chain_step_ == 0; }

  RowOrder operator[](int64_t chain) const {
    const int64_t i = chain * chain_step_;
    return {&row_indices_[i * row_count_], &group_starts_[i * row_count_], flags_[i].has_ties,
            flags_[i].has_nan};
  }

 private:
  struct Flags {
    bool has_ties = false, has_nan = false;
  };

  template <class A>
  auto get_accessor(int64_t chain) const {
    const A* const first = static_cast<const A*>(a_.data) + chain * a_.row_stride;
    return [first, stride = a_.column_stride](int64_t row) { return first[row * stride]; };
  }

  void set_identity_order(int64_t chain) {
    for (int32_t i = 0; i < row_count_; ++i)
      row_indices_[chain * row_count_ + i] = group_starts_[chain * row_count_ + i] = i;
  }

  template <class A>
  void sort_chains(ParallelContext& context) {
    const int64_t order_count = flags_.size(), row_count = row_count_;
    // Short chains are read in batches, as a vector load stalls on stores made just before it.
    const int64_t batch_size = std::min(order_count, ceil_div(1024, row_count + 1));
    context.parallel_for(ceil_div(order_count, batch_size), 10.0 * batch_size * row_count,
                         [&](TaskQueue& tasks) {
      Buffer<double> keys(batch_size * row_count);
      Argsort<double> argsort;
      tasks.for_each([&](int64_t task) {
        const int64_t first = task * batch_size, n = std::min(batch_size, order_count - first);
        for (int64_t c = 0; c < n; ++c) {
          const auto a = get_accessor<A>(first + c);
          for (int64_t i = 0; i < row_count; ++i)
            keys[c * row_count + i] = -double(a(i));  // Argsort is descending.
        }
        for (int64_t c = 0; c < n; ++c) sort_chain<A>(first + c, &keys[c * row_count], argsort);
      });
    });
  }

  template <class A>
  void sort_chain(int64_t chain, double* keys, Argsort<double>& argsort) {
    const int32_t n = int32_t(row_count_);
    int32_t* const row_indices = &row_indices_[chain * n];
    int32_t* const group_starts = &group_starts_[chain * n];
    const auto a = get_accessor<A>(chain);
    if (std::any_of(keys, keys + n, [](double key) { return std::isnan(key); })) {
      flags_[chain].has_nan = true;
      return set_identity_order(chain);
    }
    const auto is_inexact = [](double key) { return std::abs(key) >= 0x1p53; };
    if (std::is_integral_v<A> && std::any_of(keys, keys + n, is_inexact)) {
      // Doubles cannot represent integers this large, such as times in nanoseconds. So sort by the
      // low 32 bits, and then, stably, by the high 32 bits.
      for (int32_t i = 0; i < n; ++i) keys[i] = -double(int64_t(a(i)) & UINT32_MAX);
      int32_t* const by_low = group_starts;
      argsort(keys, n).copy(n, by_low);
      for (int32_t i = 0; i < n; ++i) keys[i] = -double(int64_t(a(by_low[i])) >> 32);
      const SortOrder by_high = argsort(keys, n);
      for (int32_t i = 0; i < n; ++i) row_indices[i] = by_low[by_high[i]];
    } else {
      argsort(keys, n).copy(n, row_indices);
    }
    const auto sorted_a = [=](int32_t index) { return a(row_indices[index]); };
    flags_[chain].has_ties = find_group_starts(n, sorted_a, group_starts);
  }

  const StridedView a_;
  const int64_t row_count_, chain_step_;
  std::vector<Flags> flags_;
  Buffer<int32_t> row_indices_, group_starts_;
};

}  // namespace cmtp2
