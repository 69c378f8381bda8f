// One step of the optimizer in backends/reference/network.py, in a single pass over the parameters.
#include "ops/network/interface.h"
#include "runtime/buffer.h"
#include "runtime/parallel.h"
#include "simd/arithmetic.h"

namespace cmtp2 {
namespace {

constexpr int64_t kChunkSize = 4096;

template <bool IsWeight, bool IsPenalized>
void update_range(const AdamArgs args, int64_t first, int64_t end) {
  using V = Vec<float>;
  const float correction = std::sqrt(1 - std::pow(args.beta2, *args.step));
  const float rate = args.learning_rate * correction / (1 - std::pow(args.beta1, *args.step));
  for_each_vector<float>(end - first, [&](int64_t offset, int n) CMTP2_LAMBDA {
    const int64_t i = first + offset;
    const auto move_toward = [&](float* average, V value, float weight) CMTP2_LAMBDA {
      const V old = load_partial(average + i, n), updated = old + (value - old) * weight;
      store_partial(average + i, updated, n);
      return updated;
    };
    const V grad = load_partial(args.gradient + i, n);
    const V mean = move_toward(args.first_moments, grad, 1 - args.beta1),
            square = move_toward(args.second_moments, grad * grad, 1 - args.beta2);
    V value = load_partial(args.parameters + i, n);
    if constexpr (IsWeight) value *= args.decay_factor;
    value -= rate * mean / (square_root(square) + args.epsilon * correction);
    if constexpr (IsPenalized) {
      const V threshold = load_partial(args.l1_fractions + i, n) * args.l1_threshold;
      value -= minimum(maximum(value, -threshold), threshold);
    }
    if constexpr (IsWeight) value = maximum(load_partial(args.floors + i, n), value);
    store_partial(args.parameters + i, value, n);
    move_toward(args.averaged_parameters, value, args.averaging);
  });
}

}  // namespace

void run_adam_step(const AdamArgs& args, ParallelContext& context) {
  ++*args.step;
  context.parallel_for(ceil_div(args.parameter_count, kChunkSize), 3 * kChunkSize,
                       [&](TaskQueue& tasks) {
    tasks.for_each([&](int64_t task) {
      [[maybe_unused]] const FlushSubnormals flush;
      const int64_t first = task * kChunkSize,
                    end = std::min(first + kChunkSize, args.parameter_count);
      const int64_t penalized_end = std::clamp(args.penalized_count, first, end),
                    weight_end = std::clamp(args.weight_count, first, end);
      update_range<true, true>(args, first, penalized_end);
      update_range<true, false>(args, penalized_end, weight_end);
      update_range<false, false>(args, weight_end, end);
    });
  });
}

}  // namespace cmtp2
