// The largest violation that has each column of each chain as its lower threshold.
// backends/reference/max_violation.py explains the method.
#include "ops/interface.h"
#include "runtime/buffer.h"
#include "runtime/parallel.h"
#include "runtime/strided.h"

namespace cmtp2 {
namespace {

template <class T>
class ColumnSearch {
 public:
  explicit ColumnSearch(const MaxViolationArgs& args)
      : args_(args),
        min_before_group_(ceil_div(args_.column_count, kLanes<T>)),
        running_min_(ceil_div(args_.column_count, kLanes<T>)) {}

  T find_max_violation(int64_t chain, int64_t l) {
    const int64_t later_column_count = args_.column_count - l - 1,
                  vector_count = ceil_div(later_column_count, kLanes<T>);
    Vec<T>* const min_before_group = min_before_group_.data();
    Vec<T>* const running_min = running_min_.data();
    std::fill_n(running_min, vector_count, splat(kInfinity<T>));
    const auto mask_to_nan = [mask_threshold = T(args_.mask_threshold)](Vec<T> x)
                                 CMTP2_LAMBDA { return x <= mask_threshold ? kNaN<T> : x; };
    Vec<T> max_violation{};
    for (int64_t i = 0, row_index = chain * args_.row_count; i < args_.row_count;
         ++i, ++row_index) {
      const T* const row =
          static_cast<const T*>(args_.log_cdf.data) + row_index * args_.column_count + l;
      const Vec<T> at_l = splat(*row), left_at_l = mask_to_nan(at_l);
      const bool is_group_start = args_.group_starts[row_index] == i;
      for_each_vector<T>(later_column_count, [&](int64_t k, int n) CMTP2_LAMBDA {
        const int64_t v = k / kLanes<T>;
        const Vec<T> at_k = iota<T>() < T(n) ? load_partial(row + 1 + k, n) : kNaN<T>;
        if (is_group_start) min_before_group[v] = running_min[v];
        // maximum and minimum skip a NaN in their first argument.
        max_violation = maximum((left_at_l - at_k) - min_before_group[v], max_violation);
        running_min[v] = minimum(at_l - mask_to_nan(at_k), running_min[v]);
      });
    }
    return reduce_lanes(max_violation, maximum<Vec<T>>);
  }

 private:
  const MaxViolationArgs& args_;
  Buffer<Vec<T>> min_before_group_, running_min_;  // over lesser a, and over all earlier rows
};

}  // namespace

void compute_max_violation(const MaxViolationArgs& args, void* result, ParallelContext& context) {
  dispatch_compute_dtype(args.log_cdf.dtype, [&]<class T>(T) {
    context.parallel_for(args.chain_count * args.column_count,
                         args.row_count * (args.column_count / 4.0 + 8), [&](TaskQueue& tasks) {
      ColumnSearch<T> search(args);
      tasks.for_each([&](int64_t i) {
        static_cast<T*>(result)[i] =
            search.find_max_violation(i / args.column_count, i % args.column_count);
      });
    });
  });
}

}  // namespace cmtp2
