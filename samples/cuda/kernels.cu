#include "kernels.h"

namespace {

__global__ void find_error(const float* weights, float x, float* error) {
  float sum = 0;
  for (int k = 0; k < TERMS; ++k) sum += (weights[k] - 1.0F / (1 + k)) * cosf(k * x);
  *error = sum;
}

__global__ void find_gradients(const float* error, float x, float share, float* gradients) {
  gradients[threadIdx.x] = share * *error * cosf(threadIdx.x * x);
}

__global__ void step_down(float* masters, const float* gradients, int64_t count) {
  if (threadIdx.x < count) masters[threadIdx.x] -= 0.05F * gradients[threadIdx.x];
}

}  // namespace

void forward(const float* weights, float x, float* error, cudaStream_t stream) {
  find_error<<<1, 1, 0, stream>>>(weights, x, error);
}

void backward(const float* error, float x, float share, float* gradients, cudaStream_t stream) {
  find_gradients<<<1, TERMS, 0, stream>>>(error, x, share, gradients);
}

void descend(float* masters, const float* gradients, int64_t count, cudaStream_t stream) {
  step_down<<<1, TERMS, 0, stream>>>(masters, gradients, count);
}
