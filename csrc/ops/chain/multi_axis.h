// Counts for chains on a grid of several axes, where no sort applies: every pair is visited.
#pragma once

#include <mutex>

#include "ops/chain/lines.h"
#include "ops/penalty/pair_block.h"
#include "ops/penalty/pair_iterator.h"

namespace cmtp2 {

// Requires a contiguous log_cdf in the compute dtype. `counts` has the same shape.
template <class T>
void count_multi_axis(const ChainBatch& batch, Int<T>* counts) {
  constexpr int W = kLanes<T>;
  const ChainArgs& args = batch.args;
  const int64_t row_count = batch.row_count, point_count = batch.column_count,
                pairs_per_chain = PairIterator::count_pairs(row_count);
  const int64_t pair_count = args.chain_count * pairs_per_chain;
  std::fill_n(counts, args.chain_count * row_count * point_count, 0);
  std::mutex counts_lock;

  batch.context.parallel_for(ceil_div(pair_count, W), PairBlock<T>::estimate_cycles(point_count),
                             [&](TaskQueue& tasks) {
    PairBlock<T> block(args.grid_shape, args.limits);
    int64_t pending_offsets[2][W];  // of the rows of the pairs that are not yet counted
    int lane_count = 0;
    const auto flush = [&] {
      for (int corner : {kFirst, kSecond})
        block.read(corner, args.log_cdf, pending_offsets[corner], lane_count);
      block.template count<true>();
      const std::lock_guard lock(counts_lock);
      for (int corner : {kFirst, kSecond})
        block.add_counts(corner, counts, pending_offsets[corner], lane_count);
      lane_count = 0;
    };
    tasks.for_each([&](int64_t task) {
      int64_t chain = task * W / pairs_per_chain;
      PairIterator pair(row_count, task * W % pairs_per_chain);
      for (int64_t remaining_count = std::min<int64_t>(W, pair_count - task * W);
           remaining_count > 0; --remaining_count) {
        const RowOrder order = batch.orders[chain];
        if (order.group_starts[pair.first] != order.group_starts[pair.second]) {
          pending_offsets[kFirst][lane_count] =
              (chain * row_count + order.row_indices[pair.first]) * point_count;
          pending_offsets[kSecond][lane_count] =
              (chain * row_count + order.row_indices[pair.second]) * point_count;
          if (++lane_count == W) flush();
        }
        chain += pair.advance();
      }
    });
    if (lane_count) flush();
  });
}

}  // namespace cmtp2
