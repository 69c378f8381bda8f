// The integral behind the incomplete beta and gamma functions, and its three partial derivatives.
// backends/reference/quadrature.py explains the method.
#include "ops/interface.h"
#include "runtime/buffer.h"
#include "runtime/parallel.h"
#include "simd/half.h"
#include "simd/math.h"

namespace cmtp2 {
namespace {

using V = Vec<double>;
constexpr int W = kLanes<double>;

// Each step runs over several vectors, so that the library's calls overlap.
class Batch {
 public:
  static constexpr int kVectorCount = 8, kEntryCount = kVectorCount * W;

  // Lanes past the end repeat the last entry.
  Batch(const QuadratureArgs& args, int64_t first)
      : args_(args),
        first_(first),
        entry_count_(int(std::min<int64_t>(kEntryCount, args_.entry_count - first))) {
    const auto read = [&](const double* source, int i) {
      return gather_widened<double>(
          [&](int r) { return source[first + std::min(i * W + r, entry_count_ - 1)]; });
    };
    for_each_index([&](int i) {
      a_[i] = read(args_.a, i), c_[i] = read(args_.c, i), x_[i] = read(args_.x, i);
      const V direction = read(args_.direction, i), slope = direction * (c_[i] * x_[i] - a_[i]);
      V root = slope * slope + 2 * args_.log_density_cutoff * (c_[i] * x_[i] * (1 - x_[i]));
      for (int r = 0; r < W; ++r) root[r] = std::sqrt(root[r]);
      end_[i] = direction * (2 * args_.log_density_cutoff / (slope + root));
    });
  }

  void find_endpoints() {
    for (int step = 0; step < args_.newton_step_count; ++step) {
      evaluate(1);
      for_each_index([&](int i) {
        const V slope = a_[i] - c_[i] * (x_[i] + x_[i] * expm1_[i]) * inverse_[i];
        end_[i] -= (log_density_[i] + args_.log_density_cutoff) / slope;
      });
    }
  }

  // `partials` is [3, entry_count], for a, c and x. It may be null.
  void integrate(double* integrals, double* partials) {
    V sums[4][kVectorCount] = {};
    for (size_t node = 0; node < args_.nodes.size(); ++node) {
      const double fraction = (args_.nodes[node] + 1) / 2, weight = args_.weights[node] / 2;
      evaluate(fraction);
      for_each_index([&](int i) { log_density_[i] = exp(log_density_[i]); });
      for_each_index([&](int i) {
        const V term = log_density_[i] * weight;
        sums[0][i] += term;
        sums[1][i] += term * (end_[i] * fraction);
        sums[2][i] -= term * log_base_[i];
        sums[3][i] -= term * (expm1_[i] * inverse_[i]) * c_[i];
      });
    }
    for (int part = 0; part < (partials ? 4 : 1); ++part) {
      double* const destination =
          (part ? partials + (part - 1) * args_.entry_count : integrals) + first_;
      for_each_vector<double>(entry_count_, [&](int64_t k, int n) {
        store_partial(destination + k, sums[part][k / W] * maximum(end_[k / W], -end_[k / W]), n);
      });
    }
  }

 private:
  template <class Body>
  static CMTP2_INLINE void for_each_index(Body&& body) {
    for (int i = 0; i < kVectorCount; ++i) body(i);
  }

  // Evaluates at v = fraction * end_. Older C libraries have no expm1 or log1p of vectors.
  void evaluate(double fraction) {
    for_each_index([&](int i) { expm1_[i] = exp(end_[i] * fraction); });
    for_each_index([&](int i) {
      const V v = end_[i] * fraction;
      expm1_[i] = v * v < 1e-10 ? v + v * v / 2 : expm1_[i] - 1;
      log_base_[i] = 1 + x_[i] * expm1_[i];
      inverse_[i] = 1 / log_base_[i];
    });
    // A gamma's base is always 1.
    for_each_index(
        [&](int i) { log_base_[i] = to_bitmask(log_base_[i] != 1) ? log(log_base_[i]) : V{}; });
    for_each_index([&](int i) {
      const V increment = x_[i] * expm1_[i];
      log_base_[i] += (increment - ((1 + increment) - 1)) * inverse_[i];  // the rounding error
      log_density_[i] = a_[i] * (end_[i] * fraction) - c_[i] * log_base_[i];
    });
  }

  const QuadratureArgs& args_;
  const int64_t first_;
  const int entry_count_;
  V a_[kVectorCount], c_[kVectorCount], x_[kVectorCount], end_[kVectorCount];
  // expm1_ is expm1(v). The base is 1 + x * expm1(v), and inverse_ is its reciprocal.
  V expm1_[kVectorCount], log_base_[kVectorCount], inverse_[kVectorCount],
      log_density_[kVectorCount];
};

}  // namespace

void compute_quadrature(const QuadratureArgs& args, double* integrals, double* partials,
                        ParallelContext& context) {
  const double cycles = 60.0 * Batch::kVectorCount * args.nodes.size();
  context.parallel_for(ceil_div(args.entry_count, Batch::kEntryCount), cycles,
                       [&](TaskQueue& tasks) {
    tasks.for_each([&](int64_t task) {
      Batch batch(args, task * Batch::kEntryCount);
      batch.find_endpoints();
      batch.integrate(integrals, partials);
    });
  });
}

}  // namespace cmtp2
