// Crossing the C ABI: errors, and the names of dtypes.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>

#include "shardkeep/libtorch/error.hpp"
#include "shardkeep/trainer.h"

namespace shardkeep::detail {

// Takes over a call's result.
void check(sk_error* error);

// Runs `action` for core, which takes no exceptions.
template <typename Action>
sk_error* guard(const Action& action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const Error& error) {
    return sk_error_create(error.code(), error.what());
  } catch (const c10::Error& error) {
    return sk_error_create(SK_ERROR_TRAINER, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return sk_error_create(SK_ERROR_TRAINER, error.what());
  }
}

// A C callback whose context is a `Self`.
template <typename Self, auto kMethod, typename... Arguments>
sk_error* callback(void* self, Arguments... arguments) {
  return guard([&] { (static_cast<Self*>(self)->*kMethod)(arguments...); });
}

void warn(const std::string& message);

// As safetensors spells it. `owner` is for the error if it has no such type.
const char* dtype_name(at::ScalarType dtype, const std::string& owner);
at::ScalarType dtype_named(std::string_view name);

// As in sk_tensor.
inline std::uint32_t device_number(const at::Tensor& tensor) {
  return tensor.is_cuda() ? SK_CUDA_DEVICE(tensor.get_device()) : SK_HOST;
}

// Throws unless it is a dense tensor on the CPU or a GPU.
void check_storable(const std::string& name, const at::Tensor& tensor);

}  // namespace shardkeep::detail
