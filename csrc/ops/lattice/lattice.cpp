// The lattice penalty: one pass over the meets and joins, a vector of pairs at a time.
#include <mutex>

#include "ops/penalty/pair_block.h"
#include "ops/penalty/pair_iterator.h"
#include "ops/penalty/sums.h"
#include "runtime/parallel.h"

namespace cmtp2 {
namespace {

template <class T>
class LatticeKernel {
 public:
  LatticeKernel(const LatticeArgs& args, const LatticeResult& result, ParallelContext& context)
      : args_(args),
        result_(result),
        context_(context),
        log_cdf_(static_cast<const T*>(args_.log_cdf.data)),
        grad_(static_cast<T*>(result.grad)),
        point_count_(count_points(args_.grid_shape)),
        entry_count_(args_.row_count * point_count_),
        block_count_(point_count_ ? ceil_div(args_.pair_count, W) : 0),
        sums_(block_count_ + ceil_div(entry_count_, kChunkSize)) {}

  void run() {
    const auto is_out_of_range = [&](int64_t row) { return row < 0 || row >= args_.row_count; };
    if (args_.pairs &&
        std::any_of(args_.pairs, args_.pairs + 2 * args_.pair_count, is_out_of_range))
      throw InvalidInput{};
    advise_huge_pages(grad_, entry_count_);
    for (const DenseView counts : {result_.meet_counts, result_.join_counts})
      dispatch_count_dtype(counts, [&](auto* destination) {
        advise_huge_pages(destination, args_.pair_count * point_count_);
      });

    // A pair adds up to 2 * point_count to a row's count, so this many blocks cannot overflow one.
    const int64_t blocks_per_pass = INT32_MAX / (2 * W * std::max<int64_t>(point_count_, 1));
    int64_t first = 0;
    do {
      count_blocks(first, std::min(blocks_per_pass, block_count_ - first));
    } while ((first += blocks_per_pass) < block_count_);

    // The sums are added in order, so the bits do not depend on the thread schedule.
    const auto total = std::accumulate(sums_.begin(), sums_.end(), 0.0L);
    const T value = T(compute_penalty(double(total), args_.scale, has_invalid_entry_));
    *static_cast<T*>(result_.value) = value;
    if (result_.count_scale)
      *static_cast<T*>(result_.count_scale) = std::isfinite(value) ? T(args_.scale) : kNaN<T>;
    if (grad_ && !std::isfinite(value)) std::fill_n(grad_, entry_count_, kNaN<T>);
  }

 private:
  static constexpr int W = kLanes<T>;
  static constexpr int64_t kChunkSize = 4096;  // entries for each task of finalize_rows

  // Each thread has a private copy of the row counts, and the thread limit keeps the copies within
  // the inputs' size. In the first pass, the gradient's memory holds one copy.
  void count_blocks(int64_t first, int64_t n) {
    const double cycles = PairBlock<T>::estimate_cycles(point_count_);
    const int thread_count = int(std::min<int64_t>(context_.get_thread_count(n * cycles),
                                                   2 + args_.pair_count / (args_.row_count + 1)));
    std::vector<Int<T>*> copies;
    std::vector<Buffer<Int<T>>> owned;
    std::mutex lock;
    const auto allocate_copy = [&] {
      const std::lock_guard guard(lock);
      const bool uses_grad_memory = grad_ && first == 0 && copies.empty();
      return copies.emplace_back(uses_grad_memory ? reinterpret_cast<Int<T>*>(grad_)
                                                  : owned.emplace_back(entry_count_).data());
    };
    context_.parallel_for(n, cycles, thread_count, [&](TaskQueue& tasks) {
      PairBlock<T> pair_block(args_.grid_shape, args_.limits);
      Int<T>* const row_counts = allocate_copy();
      std::fill_n(row_counts, entry_count_, 0);
      tasks.for_each([&](int64_t block) { count_block(first + block, pair_block, row_counts); });
    });
    context_.parallel_for(ceil_div(entry_count_, kChunkSize), kChunkSize, [&](TaskQueue& tasks) {
      tasks.for_each([&](int64_t chunk) { finalize_rows(chunk, copies, first > 0); });
    });
  }

  void finalize_rows(int64_t chunk, const std::vector<Int<T>*>& copies, bool accumulate) {
    const int64_t first = chunk * kChunkSize, n = std::min(kChunkSize, entry_count_ - first);
    const T* const log_cdf = log_cdf_ + first;
    T* const grad = grad_ ? grad_ + first : nullptr;
    if (has_invalid_entry(log_cdf, n, args_.limits)) has_invalid_entry_ = true;
    ViolationSum<T> sum;
    for_each_vector<T>(n, [&, scale = T(args_.scale)](int64_t i, int lane_count) CMTP2_LAMBDA {
      Vec<Int<T>> count{};
      for (const Int<T>* counts : copies) count += load_partial(counts + first + i, lane_count);
      sum.add(count, load_partial(log_cdf + i, lane_count));
      if (!grad) return;
      const Vec<T> previous = accumulate ? load_partial(grad + i, lane_count) : Vec<T>{};
      store_partial(grad + i, previous + counts_to_grad(count, scale), lane_count);
    });
    sums_[block_count_ + chunk] += sum.total();
  }

  void count_block(int64_t block, PairBlock<T>& pair_block, Int<T>* row_counts) {
    const int64_t first = block * W, point_count = point_count_;
    const int lane_count = int(std::min<int64_t>(W, args_.pair_count - first));
    int64_t offsets[kCornerCount][W];
    if (args_.pairs) {
      for (int r = 0; r < lane_count; ++r) {
        offsets[kFirst][r] = args_.pairs[first + r] * point_count;
        offsets[kSecond][r] = args_.pairs[args_.pair_count + first + r] * point_count;
      }
    } else {
      PairIterator pair(args_.row_count, first);
      for (int r = 0; r < lane_count; ++r, pair.advance()) {
        offsets[kFirst][r] = pair.first * point_count;
        offsets[kSecond][r] = pair.second * point_count;
      }
    }
    const StridedView rows{log_cdf_, args_.log_cdf.dtype, 0, point_count, 1};
    for (int corner : {kFirst, kSecond}) pair_block.read(corner, rows, offsets[corner], lane_count);
    for (int corner : {kMeet, kJoin}) {
      const StridedView& view = corner == kMeet ? args_.meet : args_.join;
      compute_row_offsets(view, first, lane_count, offsets[corner]);
      const bool is_out_of_range =
          pair_block.read(corner, view, offsets[corner], lane_count).has_out_of_range_entry();
      const T* const entries = reinterpret_cast<const T*>(pair_block.entries(corner));
      if (is_out_of_range && has_invalid_entry(entries, W * point_count, args_.limits))
        has_invalid_entry_ = true;
      // Overlaps loading the next block with counting this one.
      prefetch_rows<T>(view, first + W, std::min<int64_t>(W, args_.pair_count - first - W),
                       point_count);
    }
    pair_block.template count<false>();

    for (int corner : {kFirst, kSecond})
      pair_block.add_counts(corner, row_counts, offsets[corner], lane_count);
    ViolationSum<T> sum;
    const auto is_active = iota<Int<T>>() < lane_count;
    for (int corner : {kMeet, kJoin}) {
      const auto* const counts = pair_block.counts(corner);
      const auto* const entries = pair_block.entries(corner);
      for (int64_t k = 0; k < point_count; ++k) sum.add(counts[k] & is_active, entries[k]);
      const DenseView destination = corner == kMeet ? result_.meet_counts : result_.join_counts;
      dispatch_count_dtype(destination, [&](auto* narrow) {
        std::copy_n(pair_block.pack_counts(corner), lane_count * point_count,
                    narrow + first * point_count);
      });
    }
    sums_[block] = sum.total();
  }

  const LatticeArgs& args_;
  const LatticeResult& result_;
  ParallelContext& context_;
  const T* const log_cdf_;
  T* const grad_;
  const int64_t point_count_, entry_count_, block_count_;
  std::vector<double> sums_;  // of violations: for each block, then each chunk of log_cdf
  std::atomic<bool> has_invalid_entry_{false};
};

}  // namespace

void compute_lattice(const LatticeArgs& args, const LatticeResult& result,
                     ParallelContext& context) {
  dispatch_compute_dtype(args.log_cdf.dtype,
                         [&]<class T>(T) { LatticeKernel<T>(args, result, context).run(); });
}

}  // namespace cmtp2
