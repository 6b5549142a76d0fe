// The CUDA module. It uses only the driver's API, so it suits whichever runtime the trainer has.
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/sample_arguments.h"
#include "sample_ptx.h"

namespace shardkeep {
namespace {

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* cause = nullptr;
  cuGetErrorString(result, &cause);
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           (cause != nullptr ? cause : "an unknown error"));
}

// While any thread captures a CUDA graph in the default mode, a call that is deemed unsafe, such as
// the query of an event, fails on every thread and spoils the capture. Ours touch no captured work.
class BesideCaptures {
 public:
  BesideCaptures() { check(cuThreadExchangeStreamCaptureMode(&mode_), "work beside a capture"); }
  ~BesideCaptures() { cuThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Leaves the thread's own context as it was.
class InContext {
 public:
  explicit InContext(CUcontext context) { check(cuCtxPushCurrent(context), "enter its context"); }
  ~InContext() {
    CUcontext left = nullptr;
    cuCtxPopCurrent(&left);
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;

 private:
  const BesideCaptures beside_captures_;
};

// Events are used again and never destroyed, since that call too could be held up.
class SpareEvents {
 public:
  CUevent take() {
    CUevent event = nullptr;
    std::unique_lock lock(mutex_);
    if (events_.empty()) {
      lock.unlock();
      check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "make an event");
    } else {
      event = events_.back();
      events_.pop_back();
    }
    return event;
  }

  void give_back(CUevent event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(event);
  }

 private:
  std::mutex mutex_;
  std::vector<CUevent> events_;
};

class CudaEvent final : public Driver::Event {
 public:
  CudaEvent(CUcontext context, SpareEvents& spares)
      : context_(context), spares_(spares), event_(spares.take()) {}
  ~CudaEvent() override { spares_.give_back(event_); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  void record(CUstream stream) { check(cuEventRecord(event_, stream), "record an event"); }

  bool is_done() const override {
    if (was_done_) return true;
    const InContext within(context_);
    const CUresult result = cuEventQuery(event_);
    if (result == CUDA_ERROR_NOT_READY) return false;
    check(result, "finish its work");
    return was_done_ = true;
  }

 private:
  CUcontext context_;
  SpareEvents& spares_;
  CUevent event_;
  mutable std::atomic<bool> was_done_ = false;
};

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int ordinal) {
    CUdevice device = 0;
    check(cuInit(0), "start");
    check(cuDeviceGet(&device, ordinal), "find the tensor's device");
    // The runtime's context, and so the trainer's.
    check(cuDevicePrimaryCtxRetain(&context_, device), "open the device");
    const InContext within(context_);
    int lowest = 0;
    int highest = 0;
    check(cuCtxGetStreamPriorityRange(&lowest, &highest), "make a stream");
    check(cuStreamCreateWithPriority(&stream_, CU_STREAM_NON_BLOCKING, highest), "make a stream");
    CUmodule module = nullptr;
    check(cuModuleLoadData(&module, kSamplePtx), "load a kernel");
    check(cuModuleGetFunction(&sample_, module, "sample"), "load a kernel");
  }

  Stream own_stream() override { return stream_; }

  void pin(std::byte* memory, std::size_t bytes) override {
    const InContext within(context_);
    check(cuMemHostRegister(memory, bytes,
                            CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
          "pin memory");
  }

  std::unique_ptr<Event> record(Stream stream) override {
    const InContext within(context_);
    auto event = std::make_unique<CudaEvent>(context_, spare_events_);
    event->record(static_cast<CUstream>(stream));
    return event;
  }

  void download(Stream stream, std::byte* to, const std::byte* from, std::size_t bytes) override {
    const InContext within(context_);
    check(cuMemcpyDtoHAsync(to, reinterpret_cast<CUdeviceptr>(from), bytes,
                            static_cast<CUstream>(stream)),
          "copy to the host");
  }

  void upload(Stream stream, std::byte* to, const std::byte* from, std::size_t bytes) override {
    const InContext within(context_);
    check(cuMemcpyHtoDAsync(reinterpret_cast<CUdeviceptr>(to), from, bytes,
                            static_cast<CUstream>(stream)),
          "copy to the device");
  }

  void sample(Stream stream, std::span<const DeviceSpan> spans, std::uint64_t* digest) override {
    const InContext within(context_);
    CUdeviceptr mapped = 0;
    check(cuMemHostGetDevicePointer(&mapped, digest, 0), "reach pinned memory");
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers
    SampleArguments arguments{reinterpret_cast<std::uint64_t*>(mapped), spans.size(), {}};
    std::copy(spans.begin(), spans.end(), arguments.spans);
    void* pointer = &arguments;
    check(cuLaunchKernel(sample_, 1, 1, 1, kSpansPerSample, 1, 1, 0, static_cast<CUstream>(stream),
                         &pointer, nullptr),
          "sample the tensors");
  }

 private:
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
  CUfunction sample_ = nullptr;
  SpareEvents spare_events_;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) Driver* shardkeep_open_driver(int ordinal) {
  return new CudaDriver(ordinal);
}

}  // namespace shardkeep
