// A binding for the tests of sort/.
#pragma once

#include "bindings/common.h"
#include "sort/ties.h"

namespace cmtp2::bindings {

// Returns the descending order of `keys`, and their count deltas. `a` must be nondecreasing.
template <class T>
auto compute_order_and_count_deltas(const std::vector<T>& keys, const std::vector<double>& a) {
  const int32_t n = int32_t(keys.size());
  if (a.size() != keys.size() || std::ranges::any_of(keys, [](T key) { return key != key; }))
    throw py::value_error("keys must contain no NaN, and len(a) must equal len(keys)");
  Buffer<T> padded(n);
  std::ranges::copy(keys, padded.data());
  Argsort<T> argsort;
  const SortOrder order = argsort(padded.data(), n);
  std::vector<int32_t> indices(n), group_starts(n), count_deltas(n);
  for (int32_t rank = 0; rank < n; ++rank) indices[rank] = order[rank];
  const bool has_ties = find_group_starts(n, [&](int32_t i) { return a[i]; }, group_starts.data());
  TieGroups ties;
  ties.reset(has_ties ? group_starts.data() : nullptr, n);
  ties.compute_count_deltas(padded.data(), order, n, count_deltas.data());
  return std::pair(indices, count_deltas);
}

}  // namespace cmtp2::bindings
