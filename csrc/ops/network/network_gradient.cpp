// The gradient of a batch's loss. A task is one member, so no sum depends on the thread count.
#include "ops/network/backward.h"
#include "ops/network/head.h"
#include "runtime/parallel.h"

namespace cmtp2 {
namespace {

// The part of a block that all members share.
struct TrainingBlock {
  TrainingBlock(const BackboneArgs& args, const Head& head, const TrainingBatch& batch,
                std::span<const int64_t> row_indices)
      : inputs(args, int(row_indices.size()),
               [&](int row) { return batch.x + row_indices[row] * args.feature_count; }) {
    for (int row = 0; row < inputs.row_count; ++row) {
      const int64_t index = row_indices[row];
      head.set_interval(intervals, row, batch.positions[index],
                        batch.positions[batch.row_count + index]);
      weights[row] = batch.weights[index];
      folds[row] = batch.folds[index];
    }
  }

  EncodedBlock<float> inputs;
  Intervals intervals;
  float weights[kBlockRows] = {};
  int64_t folds[kBlockRows] = {};
};

}  // namespace

void compute_network_gradient(const BackboneArgs& args, const HeadArgs& head_args,
                              const TrainingBatch& batch, float* gradient,
                              ParallelContext& context) {
  const int64_t head_offset = ParameterLayout(args).head, batch_size = batch.row_indices.size();
  const Head head(head_args, static_cast<const float*>(args.parameters) + head_offset);
  const int64_t block_count = ceil_div(batch_size, kBlockRows);
  const double block_cycles = 3 * estimate_forward_cycles(args) * kBlockRows;
  std::vector<TrainingBlock> blocks;
  blocks.reserve(block_count);
  context.serial_for(block_count, block_cycles, [&](int64_t block) {
    const auto rest = batch.row_indices.subspan(block * kBlockRows);
    blocks.emplace_back(args, head, batch, rest.first(std::min<size_t>(kBlockRows, rest.size())));
  });

  std::vector<HeadValues> grad_heads(args.member_count, HeadValues(head_args));
  context.parallel_for(args.member_count, block_cycles * block_count, [&](TaskQueue& tasks) {
    Layers<float> layers(args);
    Activations<float> activations(args);
    MemberGradient member_gradient(args);
    tasks.for_each([&](int64_t member) {
      load_member(args, member, layers);
      member_gradient.reset(layers);
      context.serial_for(block_count, block_cycles, [&](int64_t index) {
        [[maybe_unused]] const FlushSubnormals flush;
        const TrainingBlock& block = blocks[index];
        float loss_weights[kBlockRows];
        for (int row = 0; row < kBlockRows; ++row)
          loss_weights[row] =
              block.folds[row] == batch.member_folds[member] ? 0 : block.weights[row];
        run_forward(args, block.inputs, layers, activations);
        head.differentiate(activations.last, args.output_count, block.inputs.row_count,
                           block.intervals, loss_weights, member_gradient.grad_outputs(),
                           grad_heads[member]);
        member_gradient.add_block(block.inputs, activations);
      });
      member_gradient.write(member, gradient);
    });
  });
  std::fill_n(gradient + head_offset, head_args.parameter_count, 0.0f);
  for (const HeadValues& grad_head : grad_heads)
    head.add_gradient(grad_head, gradient + head_offset);
}

}  // namespace cmtp2
