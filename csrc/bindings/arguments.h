// Validates a binding's arguments, and converts them to the views of runtime/views.h.
//
// A kernel gets a pointer only from ArgumentReader, which has checked the tensor's type, device,
// dtype and memory. The checks allocate nothing unless they fail.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>

#include "bindings/tensor_exchange.h"
#include "ops/interface.h"

namespace cmtp2 {

struct Argument {
  const char* name;
  pybind11::object value;
};

// `format` is for Python's str.format.
template <class... Values>
[[noreturn, gnu::cold, gnu::noinline]] void raise_error(PyObject* type, const char* format,
                                                        const Values&... values) {
  pybind11::set_error(type, pybind11::str(format).format(values...));
  throw pybind11::error_already_set();
}

// Rejects NaN too.
template <class T>
T check_range(const char* name, T value, std::type_identity_t<T> minimum,
              std::type_identity_t<T> maximum) {
  if (!(minimum <= value && value <= maximum))
    raise_error(PyExc_ValueError, "{} must be from {} to {}, got {}", name, minimum, maximum,
                value);
  return value;
}

class DtypeSet {
 public:
  constexpr DtypeSet(Dtype dtype) : mask_(1 << int(dtype)) {}
  constexpr DtypeSet(std::initializer_list<Dtype> dtypes) {
    for (const Dtype dtype : dtypes) mask_ |= 1 << int(dtype);
  }

  constexpr bool contains(Dtype dtype) const { return mask_ >> int(dtype) & 1; }

  std::string format() const {
    constexpr std::array kNames{"float32", "float64", "bfloat16", "float16", "int8",
                                "int16",   "int32",   "int64"};  // in the order of Dtype
    std::string text;
    for (size_t i = 0; i < kNames.size(); ++i)
      if (contains(Dtype(i))) text.append(text.empty() ? "" : " or ").append(kNames[i]);
    return text;
  }

 private:
  int mask_ = 0;
};

// A CPU tensor of an expected dtype, with allocated storage. It holds a reference to the tensor.
class TensorArgument {
 public:
  // This bounds every size that a kernel derives from a shape, so that none overflows. It matters
  // for expanded and empty tensors, whose shapes cost no memory.
  static constexpr int64_t kMaxEntryCount = int64_t{1} << 48;

  void read(Argument argument, DtypeSet dtypes) {
    name_ = argument.name;
    tensor_ = std::move(argument.value);
    if (!TensorExchange::is_tensor(tensor_))
      raise_error(PyExc_TypeError, "{} must be a torch.Tensor, got {}", name_,
                  Py_TYPE(tensor_.ptr())->tp_name);
    if (!TensorExchange::describe(tensor_, description_)) {
      const std::string message = std::string(name_) + " must be a dense CPU tensor";
      pybind11::raise_from(PyExc_TypeError, message.c_str());
      throw pybind11::error_already_set();
    }
    if (description_.device_type != TensorDescription::kCpu)
      raise_error(PyExc_ValueError, "{} must be on the CPU, got {}", name_, tensor_.attr("device"));
    const std::optional<Dtype> dtype = description_.get_dtype();
    if (!dtype || !dtypes.contains(*dtype))
      raise_error(PyExc_TypeError, "{} must have dtype {}, got {}", name_, dtypes.format(),
                  tensor_.attr("dtype"));
    dtype_ = *dtype;
    read_layout();
  }

  Dtype dtype() const { return dtype_; }
  std::span<const int64_t> shape() const { return {description_.shape, size_t(description_.ndim)}; }
  int64_t entry_count() const { return entry_count_; }

  const TensorArgument& check_ndim(int minimum, int maximum) const {
    if (description_.ndim < minimum || description_.ndim > maximum)
      raise_error(PyExc_ValueError, "{} must have from {} to {} axes, got shape {}", name_, minimum,
                  maximum, copy_shape());
    return *this;
  }

  const TensorArgument& check_shape(std::span<const int64_t> expected) const {
    if (!std::ranges::equal(shape(), expected))
      raise_error(PyExc_ValueError, "{} must have shape {}, got {}", name_,
                  Shape(expected.begin(), expected.end()), copy_shape());
    return *this;
  }

  const TensorArgument& check_shape(std::initializer_list<int64_t> expected) const {
    return check_shape(std::span(expected));
  }

  const TensorArgument& check_entry_count(int64_t expected) const {
    if (entry_count_ != expected)
      raise_error(PyExc_ValueError, "{} must have {} entries, got shape {}", name_, expected,
                  copy_shape());
    return *this;
  }

  const TensorArgument& check_contiguous() const {
    if (!is_contiguous_)
      raise_error(PyExc_ValueError, "{} must be contiguous, got shape {} with strides {}", name_,
                  copy_shape(), tensor_.attr("stride")());
    return *this;
  }

  void check_disjoint(const TensorArgument& other) const {
    if (begin_ < other.end_ && other.begin_ < end_)
      raise_error(PyExc_ValueError, "{} must not share memory with {}", name_, other.name_);
  }

  // The entries of a contiguous tensor. Null if there are none.
  template <class T = void>
  T* get_data() const {
    check_contiguous();
    return reinterpret_cast<T*>(begin_);
  }

  // The entries of a contiguous int64 tensor, each checked to be from `minimum` to `maximum`.
  const int64_t* get_indices(int64_t minimum, int64_t maximum) const {
    const int64_t* const indices = get_data<int64_t>();
    for (const int64_t index : std::span(indices, entry_count_))
      if (index < minimum || index > maximum)
        raise_error(PyExc_IndexError, "{} must hold integers from {} to {}, got {}", name_, minimum,
                    maximum, index);
    return indices;
  }

  DenseView to_dense() const { return {get_data(), dtype_}; }

  // For up to three axes.
  StridedView to_strided() const {
    return {reinterpret_cast<void*>(begin_), dtype_, get_stride(3), get_stride(2), get_stride(1)};
  }

  // As a matrix, whose columns are all the axes after the first.
  StridedView to_matrix() const {
    if (description_.ndim == 2) return to_strided();
    return {get_data(), dtype_, 0, count_points(shape().subspan(1)), 1};
  }

 private:
  void read_layout() {
    int64_t nonzero_product = 1;
    uint64_t last_offset = 0;
    bool is_empty = false;
    is_contiguous_ = true;
    for (int axis = description_.ndim - 1; axis >= 0; --axis) {
      const int64_t size = description_.shape[axis], stride = description_.strides[axis];
      is_empty |= size == 0;
      if (size <= 1) continue;
      is_contiguous_ &= stride == nonzero_product;
      last_offset += uint64_t(size - 1) * stride;
      if (__builtin_mul_overflow(nonzero_product, size, &nonzero_product) ||
          nonzero_product > kMaxEntryCount)
        raise_error(PyExc_ValueError, "{} has shape {}, past the limit of {} entries", name_,
                    copy_shape(), kMaxEntryCount);
    }
    entry_count_ = is_empty ? 0 : nonzero_product;
    is_contiguous_ |= is_empty;
    begin_ = end_ = 0;
    if (is_empty) return;
    if (is_storage_freed())
      raise_error(PyExc_ValueError, "{} has shape {}, but its storage has no memory", name_,
                  copy_shape());
    const uintptr_t item_size = description_.bits / 8;
    begin_ = description_.data + description_.byte_offset;
    end_ = begin_ + (last_offset + 1) * item_size;
    if (begin_ & (item_size - 1))
      raise_error(PyExc_ValueError, "{} must be aligned to its {}-byte entries; pass a clone",
                  name_, item_size);
  }

  // After untyped_storage().resize_(0), as in FSDP, a view's address is its offset from null. Only
  // an address that low needs the Python calls.
  bool is_storage_freed() const {
    if (!description_.data) return true;
    return description_.data < uintptr_t{1} << 40 &&
           tensor_.attr("untyped_storage")().attr("nbytes")().cast<int64_t>() == 0;
  }

  // A missing axis has a stride of 0, as has every axis of an empty tensor.
  int64_t get_stride(int axis_from_end) const {
    const int axis = description_.ndim - axis_from_end;
    return axis >= 0 && entry_count_ > 0 ? description_.strides[axis] : 0;
  }

  Shape copy_shape() const { return {shape().begin(), shape().end()}; }

  const char* name_;
  pybind11::object tensor_;
  TensorDescription description_;
  Dtype dtype_;
  int64_t entry_count_;
  uintptr_t begin_, end_;  // the addresses that its entries span
  bool is_contiguous_;
};

// The tensors of one kernel call. Read the inputs first: an output must not overlap a tensor that
// was read before it, or the kernel could overwrite an index after its range was checked.
class ArgumentReader {
 public:
  const TensorArgument& read_input(Argument argument, DtypeSet dtypes) {
    TensorArgument& tensor = tensors_.at(tensor_count_++);
    tensor.read(std::move(argument), dtypes);
    return tensor;
  }

  const TensorArgument& read_output(Argument argument, DtypeSet dtypes) {
    const TensorArgument& tensor = read_input(std::move(argument), dtypes);
    for (const TensorArgument& other : std::span(tensors_).first(tensor_count_ - 1))
      tensor.check_disjoint(other);
    return tensor;
  }

  template <class T = void>
  const T* read_input_array(Argument argument, Dtype dtype, int64_t entry_count) {
    return read_input(std::move(argument), dtype).check_entry_count(entry_count).get_data<T>();
  }

  template <class T = void>
  T* read_output_array(Argument argument, Dtype dtype, int64_t entry_count) {
    return read_output(std::move(argument), dtype).check_entry_count(entry_count).get_data<T>();
  }

  // None gives a null pointer.
  DenseView read_optional_output(Argument argument, DtypeSet dtypes, int64_t entry_count) {
    if (argument.value.is_none()) return {};
    return read_output(std::move(argument), dtypes).check_entry_count(entry_count).to_dense();
  }

 private:
  std::array<TensorArgument, 20> tensors_;
  size_t tensor_count_ = 0;
};

}  // namespace cmtp2
