/* The model is a sum of TERMS cosines. Its target has 1 / (1 + k) of the kth. */
#ifndef KERNELS_H
#define KERNELS_H

#include <cuda_runtime_api.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { TERMS = 16 };

/* The error at the point x. */
void forward(const float* weights, float x, float* error, cudaStream_t stream);
void backward(const float* error, float x, float share, float* gradients, cudaStream_t stream);
void descend(float* masters, const float* gradients, int64_t count, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
