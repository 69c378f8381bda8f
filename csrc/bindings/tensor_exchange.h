// Describes a torch.Tensor through DLPack's C exchange API. Its binary interface is stable, so
// nothing here depends on torch's version, and describing a tensor calls no Python.
//
// The two layouts are declared here because the build cannot rely on the official dlpack.h. It has
// no PyPI package of its own, torch's copy would make torch a build requirement, and an offline
// build cannot download it.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "runtime/views.h"

namespace cmtp2 {

// The layout of DLTensor, in version 1 of the DLPack standard. It is valid while the tensor lives.
struct TensorDescription {
  enum Code : uint8_t { kInteger = 0, kFloat = 2, kBrainFloat = 4 };
  static constexpr int32_t kCpu = 1;

  uintptr_t data;
  int32_t device_type, device_index, ndim;
  Code code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  // Empty for a dtype that no kernel reads.
  std::optional<Dtype> get_dtype() const {
    switch (lanes == 1 ? code << 8 | bits : 0) {
      case kFloat << 8 | 32:
        return Dtype::kFloat;
      case kFloat << 8 | 64:
        return Dtype::kDouble;
      case kFloat << 8 | 16:
        return Dtype::kFloat16;
      case kBrainFloat << 8 | 16:
        return Dtype::kBFloat16;
      case kInteger << 8 | 8:
        return Dtype::kInt8;
      case kInteger << 8 | 16:
        return Dtype::kInt16;
      case kInteger << 8 | 32:
        return Dtype::kInt32;
      case kInteger << 8 | 64:
        return Dtype::kInt64;
    }
    return std::nullopt;
  }
};

class TensorExchange {
 public:
  // Call it when the module is imported. In the initialiser of a local static, an import that
  // releases the GIL would deadlock with a second thread that waits for that static.
  static void initialize() {
    pybind11::object type = pybind11::module_::import("torch").attr("Tensor");
    const pybind11::capsule capsule = type.attr("__dlpack_c_exchange_api__");
    const Api* api = capsule.get_pointer<Api>();
    while (api && api->major != 1) api = api->older;
    if (!api || !api->describe)  // The standard makes this function optional.
      throw pybind11::import_error(
          "cmtp2_ext needs dltensor_from_py_object_no_sync from version 1 of DLPack's C exchange "
          "API, which the installed torch does not provide");
    describe_ = api->describe;
    tensor_type_ = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  }

  static bool is_tensor(pybind11::handle object) {
    return PyObject_TypeCheck(object.ptr(), tensor_type_);
  }

  // torch does not check the type of `tensor`. Returns false with a Python error set.
  static bool describe(pybind11::handle tensor, TensorDescription& description) {
    return describe_(tensor.ptr(), &description) == 0;
  }

 private:
  using Describe = int (*)(void* tensor, TensorDescription* out);

  // The layout of DLPackExchangeAPI.
  struct Api {
    uint32_t major, minor;
    const Api* older;
    void* unused[3];
    Describe describe;
  };

  static inline Describe describe_ = nullptr;
  static inline PyTypeObject* tensor_type_ = nullptr;
};

}  // namespace cmtp2
