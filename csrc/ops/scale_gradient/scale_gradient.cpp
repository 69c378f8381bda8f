// The penalties' backward pass: scales saved counts or a saved gradient, in one pass over memory.
#include "ops/interface.h"
#include "runtime/buffer.h"
#include "runtime/parallel.h"
#include "runtime/strided.h"

namespace cmtp2 {
namespace {

constexpr int64_t kChunkSize = 4096;

template <class Source, class T, class Destination>
void scale_entries(const ScaleGradientArgs& args, const Source* source, T count_scale,
                   Destination* destination, ParallelContext& context) {
  const int64_t n = args.output_count * args.entries_per_output;
  advise_huge_pages(destination, n);
  context.parallel_for(ceil_div(n, kChunkSize), kChunkSize, [&](TaskQueue& tasks) {
    tasks.for_each([&](int64_t chunk) {
      const Source* __restrict const input = source;
      Destination* __restrict const gradient = destination;
      const int64_t last = std::min((chunk + 1) * kChunkSize, n);
      for (int64_t i = chunk * kChunkSize, output = i / args.entries_per_output; i < last;
           ++output) {
        const T factor = count_scale * static_cast<const T*>(args.grad_output)[output];
        for (const int64_t end = std::min((output + 1) * args.entries_per_output, last); i < end;
             ++i)
          gradient[i] = narrow<Destination>(T(input[i]) * factor);
      }
    });
  });
}

}  // namespace

void scale_gradient(const ScaleGradientArgs& args, DenseView result, ParallelContext& context) {
  const auto scale_into = [&]<class Destination>(Destination) {
    using T = Widened<Destination>;
    Destination* const destination = static_cast<Destination*>(result.data);
    const bool has_counts = dispatch_count_dtype(args.source, [&](const auto* counts) {
      scale_entries(args, counts, *static_cast<const T*>(args.count_scale), destination, context);
    });
    if (!has_counts)
      scale_entries(args, static_cast<const T*>(args.source.data), T(1), destination, context);
  };
  if (result.dtype == Dtype::kBFloat16) scale_into(BFloat16{});
  else if (result.dtype == Dtype::kFloat16) scale_into(Float16{});
  else dispatch_compute_dtype(result.dtype, scale_into);
}

}  // namespace cmtp2
