// log(cumsum(softmax(logits))) and its gradient, with one row in each lane.
//
// Column k has a scale, and its mass is exp(logit - scale). The scale is the row's maximum logit,
// unless all logits up to k are more than kMaxLogitGap below it: then it is their maximum. So a
// running sum never underflows, and a typical row needs one exp for each entry.
//
// With p the softmax, H its running sum and T = 1 - H the tail, summed from the top:
//
//   log H[k]    = log(running mass[k] / total) + (scale[k] - the maximum logit), or log(1 - T[k])
//   gradient[j] = sum over k >= j of u[k] T[k] p[j] / H[k]  -  p[j] * sum over k < j of u[k]
//
// where u is grad_output. Neither subtracts from 1, so the upper tail keeps its precision.
#include "ops/interface.h"
#include "runtime/buffer.h"
#include "runtime/parallel.h"
#include "runtime/strided.h"
#include "simd/math.h"

namespace cmtp2 {
namespace {

// A blocked sum: 32 terms are added apart from the total, or a long row would lose them to
// rounding.
template <class T>
class RunningSum {
 public:
  CMTP2_INLINE Vec<T> value() const { return total_ + partial_; }

  CMTP2_INLINE void add(Vec<T> term, int64_t k) {
    partial_ += term;
    if (k % 32 == 0) total_ += std::exchange(partial_, Vec<T>{});
  }

  CMTP2_INLINE void multiply(Vec<T> factor) {
    total_ *= factor;
    partial_ *= factor;
  }

 private:
  Vec<T> total_{}, partial_{};
};

template <class T>
class RowBlock {
 public:
  static constexpr int W = kLanes<T>;
  using V = Vec<T>;

  explicit RowBlock(const Matrix& logits)
      : logits_(logits),
        column_count_(logits_.column_count),
        masses_(column_count_),
        tails_(column_count_),
        scales_(column_count_),
        scale_ratios_(column_count_),
        out_(column_count_) {}

  void forward(int64_t first, T* result, T* saved_softmax) {
    T* const masses = can_save_block(first, saved_softmax) ? saved_softmax + first * column_count_
                                                           : get_scratch_masses();
    compute_masses(first, masses);
    prefetch_next(first, result, saved_softmax);
    dispatch_rescaled_count([&](auto rescaled_count) { compute_logs(masses, rescaled_count); });
    write(first, result);
    if (rescaled_count_) *masses = kNotSaved;
  }

  void backward(int64_t first, const T* saved_softmax, const StridedView& grad_output, T* result) {
    const bool is_saved =
        can_save_block(first, saved_softmax) && saved_softmax[first * column_count_] != kNotSaved;
    const T* const masses = is_saved ? saved_softmax + first * column_count_ : get_scratch_masses();
    if (is_saved) rescaled_count_ = 0;
    else compute_masses(first, get_scratch_masses());
    prefetch_next(first, result, saved_softmax);
    dispatch_rescaled_count(
        [&](auto rescaled_count) { compute_grad(masses, grad_output, first, rescaled_count); });
    write(first, result);
  }

 private:
  // Large enough that typical rows are not rescaled, and small enough that grad_output / mass is
  // finite.
  static constexpr T kMaxLogitGap = 32;
  static constexpr T kLowest = std::numeric_limits<T>::lowest();  // -inf minus this is -inf
  static constexpr T kNotSaved = -1;  // marks a block with rescaled columns

  // The masses are saved with one row in each lane, so a partial last block does not fit.
  bool can_save_block(int64_t first, const T* saved_softmax) const {
    return saved_softmax && get_lane_count(first) == W;
  }

  int64_t get_next_row_count(int64_t first) const {
    return std::min<int64_t>(W, logits_.row_count - first - W);
  }

  CMTP2_INLINE void prefetch_next(int64_t first, const T* result, const T* saved_softmax) const {
    for (const T* array : {result, saved_softmax})
      if (array)
        prefetch(array, (first + W) * column_count_, get_next_row_count(first) * column_count_);
  }

  T* get_scratch_masses() const { return reinterpret_cast<T*>(masses_.data()); }

  int get_lane_count(int64_t first) const {
    return int(std::min<int64_t>(W, logits_.row_count - first));
  }

  template <class Consume>
  CMTP2_INLINE void read(const StridedView& view, int64_t first, Consume&& consume) const {
    int64_t offsets[W];
    compute_row_offsets(view, first, get_lane_count(first), offsets);
    read_lanes<T>(view, offsets, column_count_, consume);
    prefetch_rows<T>(view, first + W, get_next_row_count(first), column_count_);
  }

  void write(int64_t first, T* result) const {
    const int64_t column_count = column_count_;
    lanes_to_rows<T>(column_count, [out = out_.data()](int64_t k) CMTP2_LAMBDA {
      return out[k];
    }, [=, row_count = get_lane_count(first)](int r, int64_t k, int n, V row) CMTP2_LAMBDA {
      if (r < row_count) store_partial(result + (first + r) * column_count + k, row, n);
    });
  }

  void compute_masses(int64_t first, T* masses) {
    V* const logits = out_.data();
    V max_logit = splat(kLowest);
    read(logits_.view, first, [&](int64_t k, V column) CMTP2_LAMBDA {
      logits[k] = column;
      max_logit = maximum(column, max_logit);
    });
    max_logit_ = max_logit;
    find_scales(logits);
    for (int64_t k = 0, column_count = column_count_, rescaled_count = rescaled_count_;
         k < column_count; ++k)
      store(masses + k * W, exp_or_zero(logits[k] - (k < rescaled_count ? scales_[k] : max_logit)));
  }

  // Calls body(rescaled_count_), with a constant if it is 0, which removes the loops' branches.
  template <class Body>
  CMTP2_INLINE void dispatch_rescaled_count(Body&& body) const {
    if (rescaled_count_) body(rescaled_count_);
    else body(std::integral_constant<int64_t, 0>{});
  }

  void compute_logs(const T* masses, auto rescaled_count) const {
    const V inverse = 1 / sum_tails(masses, rescaled_count);
    V *const out = out_.data(), *const tails = tails_.data();
    for_each_running_mass(masses, rescaled_count, [&](int64_t k, V running) CMTP2_LAMBDA {
      const V tail = tails[k] * inverse, complement = 1 - tail;
      V shift{};
      if (rescaled_count && k < rescaled_count) {
        shift = running == 0 ? -kInfinity<T> : scales_[k] - max_logit_;
        running = running == 0 ? 1 : running;
      }
      const auto is_upper_tail = tail < T(0.25);
      out[k] = is_upper_tail ? complement : running * inverse;
      tails[k] = is_upper_tail ? (1 - complement) - tail : shift;  // the rounding error of 1 - tail
    });
    // A call spills every register, so the logarithms have their own loop.
    for (V *entry = out, *const end = out + column_count_; entry < end; ++entry)
      *entry = log(*entry);
    V running_max = splat(-kInfinity<T>);  // Rounding must not make the CDF decrease.
    for (int64_t k = 0, column_count = column_count_; k < column_count; ++k)
      out[k] = running_max = maximum(running_max, out[k] + tails[k]);
  }

  void compute_grad(const T* masses, const StridedView& grad_output, int64_t first,
                    auto rescaled_count) const {
    const V inverse = 1 / sum_tails(masses, rescaled_count);
    V *const out = out_.data(), *const tails = tails_.data();
    read(grad_output, first, [=](int64_t k, V u) CMTP2_LAMBDA { out[k] = u; });
    RunningSum<T> prefix_sum, suffix_sum;
    for_each_running_mass(masses, rescaled_count, [&](int64_t k, V running) CMTP2_LAMBDA {
      const V u = out[k];
      out[k] = u * (tails[k] * inverse) / running;
      if (rescaled_count && k < rescaled_count) out[k] = running == 0 ? 0 : out[k];
      tails[k] = prefix_sum.value() * inverse;  // The tail is no longer needed.
      prefix_sum.add(u, k);
    });
    V rescale_factor = splat(T(1));
    for (int64_t k = column_count_ - 1; k >= 0; --k) {
      if (rescaled_count && k < rescaled_count)
        suffix_sum.multiply(scale_ratios_[k]), rescale_factor *= scale_ratios_[k];
      suffix_sum.add(out[k], k);
      out[k] = load(masses + k * W) * (suffix_sum.value() - rescale_factor * tails[k]);
    }
  }

  // Returns the total mass.
  CMTP2_INLINE V sum_tails(const T* masses, auto rescaled_count) const {
    V* const tails = tails_.data();
    RunningSum<T> tail;
    V rescale_factor = splat(T(1));
    for (int64_t k = column_count_ - 1; k >= 0; --k) {
      const V mass = load(masses + k * W);
      tails[k] = tail.value();
      if (rescaled_count && k < rescaled_count)
        tail.add(mass * (rescale_factor *= scale_ratios_[k]), k);
      else tail.add(mass, k);
    }
    return tail.value();
  }

  void find_scales(const V* logits) {
    V running_max = splat(kLowest);
    for (rescaled_count_ = 0; rescaled_count_ < column_count_; ++rescaled_count_) {
      scales_[rescaled_count_] = running_max = maximum(logits[rescaled_count_], running_max);
      if (!to_bitmask((running_max - max_logit_ < -kMaxLogitGap) | (running_max == kLowest))) break;
    }
    V scale = max_logit_;
    for (int64_t k = rescaled_count_ - 1; k >= 0; --k) {
      const V next = scale;
      scales_[k] = scale = scales_[k] - next < -kMaxLogitGap ? scales_[k] : next;
      scale_ratios_[k] = exp_or_zero(scale - next);
    }
  }

  // Calls body(k, the sum of the masses up to k, on column k's scale).
  template <class Body>
  CMTP2_INLINE void for_each_running_mass(const T* masses, auto rescaled_count, Body&& body) const {
    RunningSum<T> running;
    for (int64_t k = 0, column_count = column_count_; k < column_count; ++k) {
      running.add(load(masses + k * W), k);
      body(k, running.value());
      if (rescaled_count && k < rescaled_count) running.multiply(scale_ratios_[k]);
    }
  }

  const Matrix& logits_;
  const int64_t column_count_;
  int64_t rescaled_count_;  // Later columns have the scale max_logit_, and a nonzero running mass.
  V max_logit_;
  Buffer<V> masses_, tails_;         // a tail sums the later masses, on the scale max_logit_
  Buffer<V> scales_, scale_ratios_;  // of the rescaled columns; exp(this scale - the next)
  Buffer<V> out_;
};

// Calls body(block, first row index) for each block of rows.
template <class T, class Body>
void for_each_block(const Matrix& logits, ParallelContext& context, Body&& body) {
  constexpr int W = kLanes<T>;
  context.parallel_for(ceil_div(logits.row_count, W), 40.0 * logits.column_count,
                       [&](TaskQueue& tasks) {
    RowBlock<T> block(logits);
    tasks.for_each([&](int64_t task) { body(block, task * W); });
  });
}

}  // namespace

void compute_log_cdf(const Matrix& logits, void* result, void* saved_softmax,
                     ParallelContext& context) {
  dispatch_compute_dtype(logits.view.dtype, [&]<class T>(T) {
    T *const destination = static_cast<T*>(result), *const softmax = static_cast<T*>(saved_softmax);
    for (T* array : {destination, softmax})
      advise_huge_pages(array, logits.row_count * logits.column_count);
    for_each_block<T>(logits, context, [&](auto& block, int64_t first) {
      block.forward(first, destination, softmax);
    });
  });
}

void compute_log_cdf_backward(const Matrix& logits, const void* saved_softmax,
                              const StridedView& grad_output, void* result,
                              ParallelContext& context) {
  dispatch_compute_dtype(logits.view.dtype, [&]<class T>(T) {
    T* const destination = static_cast<T*>(result);
    advise_huge_pages(destination, logits.row_count * logits.column_count);
    for_each_block<T>(logits, context, [&](auto& block, int64_t first) {
      block.backward(first, static_cast<const T*>(saved_softmax), grad_output, destination);
    });
  });
}

}  // namespace cmtp2
