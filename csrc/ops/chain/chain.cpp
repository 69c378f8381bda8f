// The chain penalty: selects a counting method, then converts the counts to values and a gradient.
#include "ops/chain/multi_axis.h"
#include "ops/chain/pairwise.h"
#include "ops/chain/sort_based.h"

namespace cmtp2 {
namespace {

template <class T>
class ChainKernel {
 public:
  ChainKernel(const ChainArgs& args, const ChainResult& result, ParallelContext& context)
      : args_(args),
        value_(static_cast<T*>(result.value)),
        grad_(static_cast<T*>(result.grad)),
        context_(context),
        entries_per_chain_(args_.row_count * count_points(args_.grid_shape)),
        orders_(args_, context),
        batch_{args_, orders_, context, args_.row_count, count_points(args_.grid_shape)},
        values_(args_.chain_count) {}

  void run() {
    advise_huge_pages(grad_, args_.chain_count * entries_per_chain_);
    const double pairwise_cycles =
        PairwiseCounter<T>::estimate_cycles(args_.row_count, batch_.column_count);
    const double sort_cycles =
        SortBasedCounter<T>::estimate_cycles(args_.row_count, batch_.column_count);
    if (entries_per_chain_ == 0)
      for (int64_t chain = 0; chain < args_.chain_count; ++chain) finalize_chain(chain, 0, false);
    else if (args_.grid_shape.size() > 1) run_multi_axis();
    else if (pairwise_cycles * get_idle_lane_factor() <= sort_cycles)
      run_pairwise(pairwise_cycles + entries_per_chain_);
    else run_sort_based(sort_cycles + entries_per_chain_);

    if (args_.is_summed)
      *value_ = T(std::accumulate(&values_[0], &values_[args_.chain_count], 0.0));
    else std::copy_n(values_.data(), args_.chain_count, value_);
  }

 private:
  static constexpr int W = kLanes<T>;

  // The pairwise method leaves half a vector idle for each gap between rows. The two methods round
  // different differences, so the choice between them must not depend on the thread count.
  double get_idle_lane_factor() const {
    return args_.chain_count >= W
               ? 1
               : 1 + double(W) / (args_.row_count * std::max<int64_t>(args_.chain_count, 1));
  }

  void run_pairwise(double cycles_per_task) {
    const int thread_count = context_.get_thread_count(args_.chain_count * cycles_per_task);
    const int64_t group_size = std::clamp<int64_t>(ceil_div(args_.chain_count, thread_count), 1, W);
    context_.parallel_for(ceil_div(args_.chain_count, group_size), group_size * cycles_per_task,
                          thread_count, [&](TaskQueue& tasks) {
      PairwiseCounter<T> counter(batch_, group_size);
      tasks.for_each([&](int64_t task) {
        const int64_t first = task * group_size,
                      n = std::min(group_size, args_.chain_count - first);
        double violations[W];
        counter.count(first, n, violations);
        if (grad_) counter.lines().write_grad(grad_);
        for (int64_t c = 0; c < n; ++c)
          finalize_chain(first + c, violations[c], counter.lines().is_invalid(c));
      });
    });
  }

  // Parallelizes across chains while each thread gets one, and then within each remaining chain.
  void run_sort_based(double cycles_per_task) {
    const int thread_count = context_.get_thread_count(args_.chain_count * cycles_per_task);
    const int64_t undivided_count = args_.chain_count >= 8 * thread_count
                                        ? args_.chain_count
                                        : args_.chain_count / thread_count * thread_count;
    const auto sort_chains = [&](int64_t first, int64_t n, int outer_thread_count,
                                 int inner_thread_count) {
      context_.parallel_for(n, cycles_per_task, outer_thread_count, [&](TaskQueue& tasks) {
        SortBasedCounter<T> counter(batch_);
        tasks.for_each([&](int64_t task) {
          const double violations =
              counter.count(first + task, get_chain_grad(first + task), inner_thread_count);
          if (grad_) counter.lines().write_grad(grad_);
          finalize_chain(first + task, violations, counter.lines().is_invalid(0));
        });
      });
    };
    sort_chains(0, undivided_count, thread_count, 1);
    sort_chains(undivided_count, args_.chain_count - undivided_count, 1, thread_count);
  }

  // The counts are stored in the gradient's memory, and converted in place.
  void run_multi_axis() {
    const T* const log_cdf = static_cast<const T*>(args_.log_cdf.data);
    Buffer<T> scratch(grad_ ? 0 : args_.chain_count * entries_per_chain_);
    T* const grad = grad_ ? grad_ : scratch.data();
    Int<T>* const counts = reinterpret_cast<Int<T>*>(grad);
    std::vector<bool> is_invalid(args_.chain_count);
    context_.serial_for(args_.chain_count, entries_per_chain_, [&](int64_t chain) {
      is_invalid[chain] =
          has_invalid_entry(log_cdf + chain * entries_per_chain_, entries_per_chain_, args_.limits);
    });
    count_multi_axis<T>(batch_, counts);
    context_.serial_for(args_.chain_count, entries_per_chain_,
                        [&, scale = T(args_.scale)](int64_t chain) {
      ViolationSum<T> sum;
      for_each_vector<T>(entries_per_chain_, [&, first = chain * entries_per_chain_](
                                                 int64_t i, int lane_count) CMTP2_LAMBDA {
        const auto count = load_partial(counts + first + i, lane_count);
        sum.add(count, load_partial(log_cdf + first + i, lane_count));
        store_partial(grad + first + i, counts_to_grad(count, scale), lane_count);
      });
      finalize_chain(chain, sum.total(), is_invalid[chain]);
    });
  }

  std::span<T> get_chain_grad(int64_t chain) const {
    return grad_ ? std::span(grad_ + chain * entries_per_chain_, entries_per_chain_)
                 : std::span<T>();
  }

  CMTP2_INLINE void finalize_chain(int64_t chain, double violations, bool is_invalid) {
    values_[chain] = compute_penalty(violations, args_.scale, is_invalid || orders_[chain].has_nan);
    if (!std::isfinite(T(values_[chain]))) std::ranges::fill(get_chain_grad(chain), kNaN<T>);
  }

  const ChainArgs& args_;
  T *const value_, *const grad_;
  ParallelContext& context_;
  const int64_t entries_per_chain_;
  const RowOrders orders_;
  const ChainBatch batch_;
  Buffer<double> values_;
};

}  // namespace

void compute_chain(const ChainArgs& args, const ChainResult& result, ParallelContext& context) {
  dispatch_compute_dtype(args.log_cdf.dtype,
                         [&]<class T>(T) { ChainKernel<T>(args, result, context).run(); });
}

}  // namespace cmtp2
