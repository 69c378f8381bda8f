// Scratch memory for vector code.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "simd/vector.h"

namespace cmtp2 {

constexpr int64_t ceil_div(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

// Requests huge pages for memory that is about to be written. torch does not request them, and the
// page faults of small pages would take as long as the kernel.
template <class T>
void advise_huge_pages([[maybe_unused]] T* data, [[maybe_unused]] int64_t size) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePage = 1 << 21;
  const int64_t first = round_up(intptr_t(data), kHugePage);
  const int64_t bytes =
      (intptr_t(data) + size * int64_t(sizeof(T)) - first) / kHugePage * kHugePage;
  if (data && bytes > 0) madvise(reinterpret_cast<void*>(first), bytes, MADV_HUGEPAGE);
#endif
}

// An aligned, uninitialized array. Two vectors of padding at the end let loops overrun the size.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t size) { reserve(size); }

  // Discards the contents if it has to grow. An aligned `new` would bypass malloc's thread cache.
  T* reserve(int64_t size) {
    if (size > capacity_) {
      memory_.reset(new std::byte[size * sizeof(T) + 3 * kAlign]);
      data_ = reinterpret_cast<T*>(round_up(intptr_t(memory_.get()), kAlign));
      capacity_ = size;
      advise_huge_pages(data_, size);
    }
    return data_;
  }

  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  static constexpr int64_t kAlign = 64;
  std::unique_ptr<std::byte[]> memory_;
  T* data_ = nullptr;
  int64_t capacity_ = -1;
};

}  // namespace cmtp2
