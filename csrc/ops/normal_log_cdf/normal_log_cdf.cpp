// The standard normal log-CDF and its derivative, from erfc. backends/reference/normal.py explains
// the two formulas.
#include <numbers>

#include "ops/interface.h"
#include "runtime/buffer.h"
#include "runtime/parallel.h"
#include "runtime/strided.h"
#include "simd/math.h"

namespace cmtp2 {
namespace {

constexpr int64_t kChunkSize = 2048;

template <class T>
void compute_chunk(const NormalArgs& args, int64_t first, T* values, T* grad) {
  const T* const zs = static_cast<const T*>(args.z.data);
  const T log_normalizer = T(-std::log(2 * std::numbers::pi) / 2), tail_start = T(args.tail_start);
  for_each_vector<T>(std::min(kChunkSize, args.entry_count - first),
                     [&](int64_t i, int n) CMTP2_LAMBDA {
    const Vec<T> z = load_partial(zs + first + i, n),
                 tail = load_partial(values + first + i, n) / 2;
    const Vec<T> log_density = log_normalizer - z * z / 2, cdf = z >= 0 ? 1 - tail : tail;
    const auto is_far_tail = z < -tail_start;
    Vec<T> hazard = -z;
    if (to_bitmask(is_far_tail))
      for (int term = args.term_count; term > 0; --term) hazard = T(term) / hazard - z;
    const Vec<T> logarithm = log(is_far_tail ? hazard : cdf),
                 rounding_error = z >= 0 ? (1 - cdf) - tail : 0;
    store_partial(values + first + i,
                  is_far_tail ? log_density - logarithm : logarithm + rounding_error, n);
    if (grad)
      store_partial(grad + first + i, is_far_tail ? hazard : exp_or_zero(log_density) / cdf, n);
  });
}

}  // namespace

void compute_normal_log_cdf(const NormalArgs& args, void* values, void* grad,
                            ParallelContext& context) {
  dispatch_compute_dtype(args.z.dtype, [&]<class T>(T) {
    advise_huge_pages(static_cast<T*>(grad), args.entry_count);
    context.parallel_for(ceil_div(args.entry_count, kChunkSize), 6 * kChunkSize,
                         [&](TaskQueue& tasks) {
      tasks.for_each([&](int64_t task) {
        compute_chunk(args, task * kChunkSize, static_cast<T*>(values), static_cast<T*>(grad));
      });
    });
  });
}

}  // namespace cmtp2
