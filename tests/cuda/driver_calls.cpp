// What core/cuda uses of the driver's API. A use that only happens to work on a GPU is an error.
#include <cuda.h>

#include <cstring>
#include <optional>
#include <string_view>
#include <utility>

#include "cuda/sample_arguments.h"
#include "cuda/sample_span.h"
#include "gpu.h"

struct CUctx_st {};
struct CUmod_st {};
struct CUstream_st {};

struct CUfunc_st {
  bool is_loaded = false;
};

struct CUevent_st {
  stand_in::Queue* queue = nullptr;
  std::uint64_t goal = 0;
  std::optional<stand_in::Clock::time_point> first_query;
};

namespace stand_in {
namespace {

// From an event's first query until its stream moves.
constexpr std::chrono::microseconds kLatency{500};

thread_local int entered_contexts = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

Bytes bytes_at(const void* data, std::size_t size) {
  return {static_cast<std::byte*>(const_cast<void*>(data)), size};
}

Bytes bytes_at(CUdeviceptr address, std::size_t size) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers
  return {reinterpret_cast<std::byte*>(address), size};
}

CUresult unless_late(bool is_in_time) { return is_in_time ? CUDA_SUCCESS : CUDA_ERROR_TIMEOUT; }

template <typename Action>
CUresult in_context(const Action& action) {
  Call call;
  return entered_contexts > 0 ? action(call) : CUDA_ERROR_INVALID_CONTEXT;
}

// For a call that a capture in the global mode forbids on all threads.
template <typename Action>
CUresult unless_capturing(const Action& action) {
  if (!gpu().is_capturing || capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL) {
    return in_context(action);
  }
  gpu().is_capture_spoiled = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult queue_copy(CUstream stream, Bytes to, Bytes from, bool is_download) {
  return in_context([&](Call& call) {
    if (!is_pinned(is_download ? to : from)) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    ++(is_download ? gpu().counts.downloads : gpu().counts.uploads);
    Queue& queue = queue_of(stream);
    const auto copy = [=, &queue] {
      std::memcpy(to.data(), from.data(), to.size());
      if (races(queue, is_download ? from : to)) poison(to);
    };
    return unless_late(call.launch(queue, {.run = copy}));
  });
}

// The host's memory has now what the stream will have when the kernel runs.
Task sample_task(const Queue& queue, const shardkeep::SampleArguments& arguments) {
  std::uint64_t total = 0;
  std::vector<Bytes> read;
  for (std::uint64_t i = 0; i < arguments.count; ++i) {
    total += shardkeep::sample_span(arguments.spans[i], i);
    read.push_back(bytes_at(arguments.spans[i].data, arguments.spans[i].bytes));
  }
  return {.run = [&queue, total, read, digest = arguments.digest] {
    *digest = total;
    for (const Bytes bytes : read) *digest += races(queue, bytes) ? 1 : 0;
  }};
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

CUresult cuGetErrorString(CUresult error, const char** text) {
  static const std::map<CUresult, const char*> kTexts{
      {CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "the host's memory is not pinned"},
      {CUDA_ERROR_INVALID_CONTEXT, "invalid device context"},
      {CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"},
      {CUDA_ERROR_INVALID_VALUE, "invalid argument"},
      {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
      {CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"},
      {CUDA_ERROR_TIMEOUT, "the stand-in has run out of patience"}};
  *text = kTexts.contains(error) ? kTexts.at(error) : nullptr;
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  static CUctx_st primary;
  *context = &primary;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  ++entered_contexts;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  return entered_contexts-- > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return in_context([](Call&) { return CUDA_SUCCESS; });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  // Any other would wait for the default stream, and so for the trainer.
  if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
  *stream = new CUstream_st;
  return in_context([](Call&) { return CUDA_SUCCESS; });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const std::string_view ptx(static_cast<const char*>(image));
  if (ptx.find(".entry sample(") == std::string_view::npos) return CUDA_ERROR_INVALID_VALUE;
  *module = new CUmod_st;
  return unless_capturing([](Call& call) { return unless_late(call.wait_for_device()); });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = new CUfunc_st;
  return std::string_view(name) == "sample" ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostRegister(void* memory, std::size_t size, unsigned) {
  return unless_capturing([&](Call& call) {
    if (!call.wait_for_device()) return CUDA_ERROR_TIMEOUT;
    if (gpu().counts.pinned_bytes + size > gpu().settings.pinnable_bytes) {
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    gpu().counts.pinned_bytes += size;
    gpu().pinned.push_back(bytes_at(memory, size));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned) {
  *address = reinterpret_cast<CUdeviceptr>(memory);
  return in_context([&](Call&) {
    return is_pinned(bytes_at(memory, 1)) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  *event = new CUevent_st;
  return in_context([](Call&) { return CUDA_SUCCESS; });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return in_context([&](Call&) {
    Queue& queue = queue_of(stream);
    *event = {&queue, queue.end()};
    return CUDA_SUCCESS;
  });
}

CUresult cuEventQuery(CUevent event) {
  const CUresult result = unless_capturing([&](Call&) {
    if (event->queue == nullptr || event->queue->done >= event->goal) return CUDA_SUCCESS;
    if (!event->first_query) {
      event->first_query = Clock::now();
      ++gpu().counts.round_trips;
      return CUDA_ERROR_NOT_READY;
    }
    const bool is_done =
        Clock::now() > *event->first_query + kLatency && advance(*event->queue, event->goal);
    return is_done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
  ++gpu().counts.queries;
  return result;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t size, CUstream stream) {
  return queue_copy(stream, bytes_at(to, size), bytes_at(from, size), true);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t size, CUstream stream) {
  return queue_copy(stream, bytes_at(to, size), bytes_at(from, size), false);
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** parameters, void**) {
  const auto& arguments = *static_cast<const shardkeep::SampleArguments*>(parameters[0]);
  if (arguments.count > threads) return CUDA_ERROR_INVALID_VALUE;
  return in_context([&](Call& call) {
    if (!std::exchange(function->is_loaded, true) && !call.wait_for_device()) {
      return CUDA_ERROR_TIMEOUT;
    }
    ++gpu().counts.kernels;
    Queue& queue = queue_of(stream);
    return unless_late(call.launch(queue, sample_task(queue, arguments)));
  });
}
