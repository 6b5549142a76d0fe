#include "calls.h"

#include <iostream>
#include <memory>
#include <utility>

namespace shardkeep::detail {
namespace {

using Type = at::ScalarType;
constexpr std::pair<const char*, Type> kDTypes[] = {
    {"F32", Type::Float},
    {"BF16", Type::BFloat16},
    {"F16", Type::Half},
    {"F64", Type::Double},
    {"C64", Type::ComplexFloat},
    {"I64", Type::Long},
    {"I32", Type::Int},
    {"I16", Type::Short},
    {"I8", Type::Char},
    {"U64", Type::UInt64},
    {"U32", Type::UInt32},
    {"U16", Type::UInt16},
    {"U8", Type::Byte},
    {"BOOL", Type::Bool},
    {"F8_E4M3", Type::Float8_e4m3fn},
    {"F8_E4M3FNUZ", Type::Float8_e4m3fnuz},
    {"F8_E5M2", Type::Float8_e5m2},
    {"F8_E5M2FNUZ", Type::Float8_e5m2fnuz},
    {"F8_E8M0", Type::Float8_e8m0fnu},
    {"F4", Type::Float4_e2m1fn_x2},
};

}  // namespace

void check(sk_error* error) {
  const std::unique_ptr<sk_error, decltype(&sk_error_destroy)> owned(error, sk_error_destroy);
  if (owned) throw Error(sk_error_message(error), sk_error_code(error));
}

void warn(const std::string& message) { std::cerr << "shardkeep: " + message + "\n"; }

const char* dtype_name(at::ScalarType dtype, const std::string& owner) {
  for (const auto& [name, type] : kDTypes) {
    if (type == dtype) return name;
  }
  throw Error(c10::str(owner, " is ", dtype, ", which safetensors cannot hold"));
}

at::ScalarType dtype_named(std::string_view name) {
  for (const auto& [known, type] : kDTypes) {
    if (known == name) return type;
  }
  throw Error(c10::str("there is no dtype ", name));
}

void check_storable(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    throw Error(
        c10::str(name, " is on ", tensor.device(), ", and only the CPU and CUDA are supported"));
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    throw Error(
        name + " is not a dense tensor, so safetensors cannot hold it; convert it with to_dense()");
  }
}

}  // namespace shardkeep::detail
