// Each member's outputs. A task is a run of blocks, which it encodes once for all their members.
#include "ops/network/forward.h"
#include "runtime/parallel.h"
#include "runtime/strided.h"

namespace cmtp2 {
namespace {

constexpr int64_t kTaskRows = 32 * kBlockRows;  // enough to amortize loading a member

template <class T>
void compute_outputs(const BackboneArgs& args, const T* x, int64_t group_count, int64_t row_count,
                     T* result, ParallelContext& context) {
  const int64_t run_count = ceil_div(row_count, kTaskRows);
  const double cycles = estimate_forward_cycles(args) * std::min(row_count, kTaskRows);
  const int64_t members_per_task = args.member_count / group_count;
  context.parallel_for(group_count * run_count, cycles * members_per_task, [&](TaskQueue& tasks) {
    Layers<T> layers(args);
    Activations<T> activations(args);
    tasks.for_each([&](int64_t task) {
      const int64_t group = task / run_count, first = task % run_count * kTaskRows,
                    end = std::min(first + kTaskRows, row_count);
      std::vector<EncodedBlock<T>> blocks;
      for (int64_t start = first; start < end; start += kBlockRows)
        blocks.emplace_back(args, int(std::min<int64_t>(kBlockRows, end - start)), [&](int row) {
          return x + (group * row_count + start + row) * args.feature_count;
        });
      context.serial_for(members_per_task, cycles, [&](int64_t index) {
        const int64_t member = group + index;
        load_member(args, member, layers);
        T* outputs = result + (member * row_count + first) * args.output_count;
        for (const EncodedBlock<T>& block : blocks) {
          run_forward(args, block, layers, activations);
          for (int64_t output = 0; output < args.output_count; ++output)
            for (int row = 0; row < block.row_count; ++row)
              outputs[row * args.output_count + output] = activations.last[row][output];
          outputs += block.row_count * args.output_count;
        }
      });
    });
  });
}

}  // namespace

void compute_network_outputs(const BackboneArgs& args, const void* x, int64_t group_count,
                             int64_t row_count, void* result, ParallelContext& context) {
  dispatch_compute_dtype(args.dtype, [&]<class T>(T) {
    compute_outputs(args, static_cast<const T*>(x), group_count, row_count, static_cast<T*>(result),
                    context);
  });
}

}  // namespace cmtp2
