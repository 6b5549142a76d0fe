// The lender's arithmetic. One kernel applies any of it, to each element by itself.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <nccl.h>

#include <cmath>
#include <cstdint>

namespace shardkeep::nccl {

struct Numbers {
  void* data = nullptr;
  ncclDataType_t type = ncclFloat32;

  template <typename T>
  __host__ __device__ T read(std::int64_t at) const {
    if (type == ncclFloat16) return __half2float(static_cast<const __half*>(data)[at]);
    if (type == ncclBfloat16) return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[at]);
    if (type == ncclFloat64) return static_cast<T>(static_cast<const double*>(data)[at]);
    if (type == ncclInt8) return static_cast<const std::int8_t*>(data)[at];
    return static_cast<const float*>(data)[at];
  }

  template <typename T>
  __host__ __device__ void write(std::int64_t at, T value) const {
    const auto single = static_cast<float>(value);
    if (type == ncclFloat16) static_cast<__half*>(data)[at] = __float2half(single);
    if (type == ncclBfloat16) static_cast<__nv_bfloat16*>(data)[at] = __float2bfloat16(single);
    if (type == ncclFloat32) static_cast<float*>(data)[at] = single;
    if (type == ncclFloat64) static_cast<double*>(data)[at] = value;
    if (type == ncclInt8) static_cast<std::int8_t*>(data)[at] = static_cast<std::int8_t>(single);
  }
};

struct Elementwise {
  enum class Kind { kScaledCopy, kAdd, kFindScale, kQuantize, kDequantize };

  Kind kind = Kind::kScaledCopy;
  std::int64_t count = 0;  // of `to`
  Numbers to;
  Numbers from;
  double factor = 1;
  const float* scales = nullptr;
  std::int64_t block = 1;

  // Most GPUs are slow in double, so it is used only where it is stored.
  __host__ __device__ void apply(std::int64_t at) const {
    to.type == ncclFloat64 ? to.write(at, result<double>(at)) : to.write(at, result<float>(at));
  }

 private:
  static constexpr float kLargestCode = 127;

  template <typename T>
  __host__ __device__ T result(std::int64_t at) const {
    if (kind == Kind::kFindScale) return largest_in_block(at) / kLargestCode;
    const T given = from.read<T>(at);
    if (kind == Kind::kScaledCopy) return static_cast<T>(factor) * given;
    if (kind == Kind::kAdd) return to.read<T>(at) + static_cast<T>(factor) * given;
    if (kind == Kind::kDequantize) return given * scales[at / block];
    const float code = rintf(static_cast<float>(given) / scales[at / block]);
    return std::isnan(code) ? 0 : fminf(fmaxf(code, -kLargestCode), kLargestCode);
  }

  __host__ __device__ float largest_in_block(std::int64_t number) const {
    float largest = 0;
    for (std::int64_t at = number * block; at < (number + 1) * block; ++at) {
      const float magnitude = fabsf(from.read<float>(at));
      if (magnitude > largest || std::isnan(magnitude)) largest = magnitude;
    }
    return largest;
  }
};

cudaError_t launch(const Elementwise& operation, cudaStream_t stream);

}  // namespace shardkeep::nccl
