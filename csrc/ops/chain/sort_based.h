// Counts for long chains, by the sort identity on every pair of lines. The identity is symmetric in
// rows and columns, and the lines run along whichever side is longer.
#pragma once

#include <mutex>

#include "ops/chain/line_ranker.h"
#include "ops/chain/lines.h"
#include "ops/penalty/pair_iterator.h"

namespace cmtp2 {

template <class T>
class SortBasedCounter {
 public:
  static double estimate_pair_cycles(double length) {
    return 280 + length * (2 + 20.0 / kLanes<int32_t>);
  }

  static double estimate_cycles(int64_t row_count, int64_t column_count) {
    return PairIterator::count_pairs(std::min(row_count, column_count)) *
           estimate_pair_cycles(std::max(row_count, column_count));
  }

  explicit SortBasedCounter(const ChainBatch& batch)
      : batch_(batch),
        is_by_column_(batch.row_count >= batch.column_count),
        lines_(batch, is_by_column_, 1),
        ranker_(std::max(batch.row_count, batch.column_count), batch.args.limits) {}

  const ChainLines<T>& lines() const { return lines_; }

  // Returns the chain's sum of violations. `grad` is the chain's slice of the gradient, or empty if
  // the gradient is skipped.
  double count(int64_t chain, std::span<T> grad, int thread_count) {
    lines_.read(chain, 1, grad);
    order_ = batch_.orders[chain];
    group_starts_ = is_by_column_ && order_.has_ties ? order_.group_starts : nullptr;
    if (lines_.is_invalid(0)) return 0;  // The sort does not support NaN.
    ranker_.start_chain(group_starts_, lines_.has_mask());
    if constexpr (std::is_same_v<T, float>)
      if (grad.empty() && ranker_.supports_key_only_sort()) return sum_without_counts(thread_count);
    if (thread_count == 1) count_serial();
    else count_parallel(thread_count);
    return lines_.sum_violations();
  }

 private:
  int64_t get_pair_count() const { return PairIterator::count_pairs(lines_.get_line_count()); }
  double get_pair_cycles() const { return estimate_pair_cycles(lines_.length()); }

  bool is_tied(const PairIterator& pair) const {
    return !is_by_column_ && order_.group_starts[pair.first] == order_.group_starts[pair.second];
  }

  // Calls body(ranker, pair, pair index) for each pair of lines that is not tied.
  template <class Body>
  void for_each_pair_serial(Body&& body) {
    if (get_pair_count() == 0) return;
    PairIterator pair(lines_.get_line_count(), 0);
    batch_.context.serial_for(get_pair_count(), get_pair_cycles(), [&](int64_t index) {
      if (!is_tied(pair)) body(ranker_, pair, index);
      pair.advance();
    });
  }

  template <class Body>
  void for_each_queued_pair(TaskQueue& tasks, Body&& body) const {
    LineRanker<T> ranker(lines_.length(), batch_.args.limits);
    ranker.start_chain(group_starts_, lines_.has_mask());
    tasks.for_each([&](int64_t index) {
      if (const PairIterator pair(lines_.get_line_count(), index); !is_tied(pair))
        body(ranker, pair, index);
    });
  }

  // The pairs' sums are added in order, so the bits do not depend on the thread schedule.
  double sum_without_counts(int thread_count) {
    pair_sums_.assign(get_pair_count(), 0);
    const auto sum = [&](LineRanker<T>& ranker, const PairIterator& pair, int64_t index) {
      pair_sums_[index] =
          ranker.sum_violations(lines_.entries(pair.first), lines_.entries(pair.second));
    };
    if (thread_count == 1) for_each_pair_serial(sum);
    else
      batch_.context.parallel_for(get_pair_count(), get_pair_cycles(), thread_count,
                                  [&](TaskQueue& tasks) { for_each_queued_pair(tasks, sum); });
    return std::accumulate(pair_sums_.begin(), pair_sums_.end(), 0.0);
  }

  void count_serial() {
    for_each_pair_serial([&](LineRanker<T>& ranker, const PairIterator& pair, int64_t) {
      const int32_t* const count_deltas = rank_pair(ranker, pair);
      if (!count_deltas) return;
      lines_.initialize_counts();
      add_count_deltas(count_deltas, pair, lines_.counts(0), nullptr);
    });
  }

  // Sharing cache lines between cores is slow, so each thread has private counts. If those copies
  // would take too much memory, the threads share the counts, with a lock for each line.
  void count_parallel(int thread_count) {
    lines_.initialize_counts();
    constexpr int64_t kMaxPrivateBytes = 1 << 19;
    const int64_t size = lines_.get_line_count() * lines_.pitch(), bytes = size * sizeof(T);
    const bool has_private_counts = bytes <= kMaxPrivateBytes * (thread_count <= 3 ? 8 : 1);
    std::vector<std::mutex> locks(lines_.get_line_count());
    batch_.context.parallel_for(get_pair_count(), get_pair_cycles(), thread_count,
                                [&](TaskQueue& tasks) {
      Buffer<Int<T>> private_counts(has_private_counts ? size : 0);
      if (has_private_counts) std::fill_n(private_counts.data(), size, 0);
      for_each_queued_pair(tasks, [&](LineRanker<T>& ranker, const PairIterator& pair, int64_t) {
        const int32_t* const count_deltas = rank_pair(ranker, pair);
        if (!count_deltas) return;
        if (has_private_counts)
          add_count_deltas(count_deltas, pair, private_counts.data(), nullptr);
        else add_count_deltas(count_deltas, pair, lines_.counts(0), locks.data());
      });
      if (!has_private_counts) return;
      const std::lock_guard lock(locks[0]);
      for (int64_t i = 0; i < size; i += kLanes<T>)
        add_to(lines_.counts(0) + i, load(&private_counts[i]));
    });
  }

  const int32_t* rank_pair(LineRanker<T>& ranker, const PairIterator& pair) const {
    return ranker.compute_count_deltas(lines_.entries(pair.first), lines_.entries(pair.second));
  }

  void add_count_deltas(const int32_t* count_deltas, const PairIterator& pair, Int<T>* all_counts,
                        std::mutex* locks) const {
    const int64_t length = round_up(lines_.length(), kLanes<T>);
    const auto apply = [&](int64_t line, auto combine) {
      const auto lock = locks ? std::unique_lock(locks[line]) : std::unique_lock<std::mutex>();
      Int<T>* const counts = all_counts + line * lines_.pitch();
      for (int64_t i = 0; i < length; i += kLanes<T>) {
        Vec<int32_t, kLanes<T>> count_delta;
        std::memcpy(&count_delta, count_deltas + i, sizeof count_delta);
        store(counts + i,
              combine(load(counts + i), __builtin_convertvector(count_delta, Vec<Int<T>>)));
      }
    };
    apply(pair.first, std::plus{});
    apply(pair.second, std::minus{});
  }

  const ChainBatch batch_;
  const bool is_by_column_;
  ChainLines<T> lines_;
  LineRanker<T> ranker_;
  RowOrder order_{};
  const int32_t* group_starts_ = nullptr;  // along the lines; null without ties
  std::vector<double> pair_sums_;
};

}  // namespace cmtp2
