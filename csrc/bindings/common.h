// Shared by the bindings: reading a named tuple's fields, and running a kernel.
#pragma once

#include "bindings/arguments.h"
#include "runtime/parallel.h"

namespace cmtp2::bindings {

using enum Dtype;
namespace py = pybind11;

// The limits of _validation.py, within which the kernels' 32-bit indices cannot overflow.
constexpr int64_t kMaxChainRowCount = 1 << 20, kMaxGridPointCount = 4096;
constexpr int64_t kMaxInt32 = INT32_MAX;

constexpr DtypeSet kComputeDtypes{kFloat, kDouble};
constexpr DtypeSet kFloatDtypes{kFloat, kDouble, kBFloat16, kFloat16};

inline Dtype get_compute_dtype(Dtype dtype) { return dtype == kDouble ? kDouble : kFloat; }

// The dtypes that a kernel which computes in `compute_dtype` widens as it reads.
inline DtypeSet get_readable_dtypes(Dtype compute_dtype) {
  return compute_dtype == kDouble ? kDouble : DtypeSet{kFloat, kBFloat16, kFloat16};
}

template <size_t N>
struct FieldName {
  constexpr FieldName(const char (&source)[N]) { std::copy_n(source, N, text); }
  char text[N];
};

// A call on a small input takes microseconds, so each field name is interned only once.
template <FieldName name, class Type = py::object>
Type get_value(py::handle object) {
  static const py::handle key = PyUnicode_InternFromString(name.text);
  return object.attr(key).cast<Type>();
}

template <FieldName name>
Argument get_field(py::handle object) {
  return {name.text, get_value<name>(object)};
}

template <FieldName name, class Type>
Type get_in_range(py::handle object, Type minimum, Type maximum) {
  return check_range(name.text, get_value<name, Type>(object), minimum, maximum);
}

template <FieldName name>
const double* read_doubles(ArgumentReader& reader, py::handle object, int64_t entry_count) {
  return reader.read_input_array<double>(get_field<name>(object), kDouble, entry_count);
}

// A matrix with at least one column, and any strides.
inline Matrix read_matrix(ArgumentReader& reader, Argument argument,
                          DtypeSet dtypes = kFloatDtypes) {
  const TensorArgument& matrix = reader.read_input(std::move(argument), dtypes).check_ndim(2, 2);
  return {.view = matrix.to_strided(),
          .row_count = matrix.shape()[0],
          .column_count = check_range("the number of columns", matrix.shape()[1], 1, kMaxInt32)};
}

inline void check_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

// Runs the kernel with the GIL released. Returns false if it throws InvalidInput; the Python caller
// then validates the tensors' contents and raises.
template <class Kernel, class... Arguments>
bool run_kernel(int thread_count, Kernel kernel, const Arguments&... arguments) {
  ParallelContext context(check_range("thread_count", thread_count, 1, kMaxInt32), check_signals);
  const py::gil_scoped_release gil_release;
  try {
    kernel(arguments..., context);
  } catch (const InvalidInput&) {
    return false;
  }
  return true;
}

}  // namespace cmtp2::bindings
