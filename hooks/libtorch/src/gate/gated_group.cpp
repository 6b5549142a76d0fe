#include "gate/gated_group.h"

#include <torch/version.h>

#include <cmath>

namespace shardkeep::detail {
namespace {

class GatedGroup final : public c10d::Backend {
 public:
  using Started = c10::intrusive_ptr<c10d::Work>;
  using Tensor = at::Tensor;
  using List = std::vector<at::Tensor>;
  using Lists = std::vector<List>;
  using Sizes = std::vector<std::int64_t>;

  GatedGroup(Group inner, std::shared_ptr<Gates> gates, Gates::OfGroup& own, at::Device device)
      : Backend(inner->getRank(), inner->getSize()),
        inner_(std::move(inner)),
        gates_(std::move(gates)),
        own_(own),
        is_on_cpu_(device.is_cpu()) {}

  Started broadcast(List& tensors, const c10d::BroadcastOptions& how) override {
    return after_gate("broadcast", how).broadcast(tensors, how);
  }
  Started allreduce(List& tensors, const c10d::AllreduceOptions& how) override {
    return after_gate("allreduce", how).allreduce(tensors, how);
  }
  Started allreduce_sparse(List& tensors, const c10d::AllreduceOptions& how) override {
    return after_gate("allreduce", how).allreduce_sparse(tensors, how);
  }
  Started allreduce_coalesced(List& tensors, const c10d::AllreduceCoalescedOptions& how) override {
    return after_gate("allreduce", how).allreduce_coalesced(tensors, how);
  }
  Started reduce(List& tensors, const c10d::ReduceOptions& how) override {
    return after_gate("reduce", how).reduce(tensors, how);
  }
  Started allgather(Lists& to, List& from, const c10d::AllgatherOptions& how) override {
    return after_gate("allgather", how).allgather(to, from, how);
  }
  Started _allgather_base(Tensor& to, Tensor& from, const c10d::AllgatherOptions& how) override {
    return after_gate("allgather", how)._allgather_base(to, from, how);
  }
  Started allgather_coalesced(Lists& to, List& from, const c10d::AllgatherOptions& how) override {
    return after_gate("allgather", how).allgather_coalesced(to, from, how);
  }
  Started allgather_into_tensor_coalesced(List& to, List& from,
                                          const c10d::AllgatherOptions& how) override {
    return after_gate("allgather", how).allgather_into_tensor_coalesced(to, from, how);
  }
  Started gather(Lists& to, List& from, const c10d::GatherOptions& how) override {
    return after_gate("gather", how).gather(to, from, how);
  }
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
  Started gather_single(Tensor& to, Tensor& from, const c10d::GatherOptions& how) override {
    return after_gate("gather", how).gather_single(to, from, how);
  }
#endif
  Started scatter(List& to, Lists& from, const c10d::ScatterOptions& how) override {
    return after_gate("scatter", how).scatter(to, from, how);
  }
  Started reduce_scatter(List& to, Lists& from, const c10d::ReduceScatterOptions& how) override {
    return after_gate("reduce_scatter", how).reduce_scatter(to, from, how);
  }
  Started _reduce_scatter_base(Tensor& to, Tensor& from,
                               const c10d::ReduceScatterOptions& how) override {
    return after_gate("reduce_scatter", how)._reduce_scatter_base(to, from, how);
  }
  Started reduce_scatter_tensor_coalesced(List& to, List& from,
                                          const c10d::ReduceScatterOptions& how) override {
    return after_gate("reduce_scatter", how).reduce_scatter_tensor_coalesced(to, from, how);
  }
  Started alltoall_base(Tensor& to, Tensor& from, Sizes& to_sizes, Sizes& from_sizes,
                        const c10d::AllToAllOptions& how) override {
    return after_gate("alltoall", how).alltoall_base(to, from, to_sizes, from_sizes, how);
  }
  Started alltoall(List& to, List& from, const c10d::AllToAllOptions& how) override {
    return after_gate("alltoall", how).alltoall(to, from, how);
  }
  Started barrier(const c10d::BarrierOptions& how) override {
    gates_->before_collective(own_, {"barrier", timeout(how.timeout), false});
    return inner_->barrier(how);
  }
  void monitoredBarrier(const c10d::BarrierOptions& how, bool waits_for_all) override {
    gates_->count(own_, "monitoredBarrier");
    inner_->monitoredBarrier(how, waits_for_all);
  }

  Started send(List& tensors, int receiver, int tag) override {
    if (receiver >= 0) gates_->before_transfer(own_, receiver, true);
    return inner_->send(tensors, receiver, tag);
  }
  Started recv(List& tensors, int sender, int tag) override {
    gates_->before_transfer(own_, sender, false);
    return inner_->recv(tensors, sender, tag);
  }
  Started recvAnysource(List& tensors, int tag) override {
    gates_->before_transfer(own_, -1, false);
    return inner_->recvAnysource(tensors, tag);
  }

  // NOLINTNEXTLINE(readability-const-return-type): as c10d has it
  const std::string getBackendName() const override { return inner_->getBackendName(); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return inner_->getBackendOptions(); }
  void setTimeout(std::chrono::milliseconds timeout) override { inner_->setTimeout(timeout); }
  bool supportsCoalescing() const override { return inner_->supportsCoalescing(); }
  void startCoalescing() override { inner_->startCoalescing(); }
  Started endCoalescing() override { return inner_->endCoalescing(); }
  std::uint64_t getSequenceNumberForGroup() override { return inner_->getSequenceNumberForGroup(); }
  void waitForPendingWorks() override { inner_->waitForPendingWorks(); }
  void eagerConnectSingleDevice(at::Device at) override { inner_->eagerConnectSingleDevice(at); }
  c10d::ErrorType getError() override { return inner_->getError(); }
  void abort() override { inner_->abort(); }
  void shutdown() override { inner_->shutdown(); }

 private:
  // Nothing tells whether the program will wait for it at once. To let it through after a while is
  // harmless on the CPU, and not on a GPU.
  Backend& after_gate(const char* name, const auto& how) {
    gates_->before_collective(own_, {name, timeout(how.timeout), is_on_cpu_ && how.asyncOp});
    return *inner_;
  }

  double timeout(std::chrono::duration<double> own) const {
    const double seconds = own.count() > 0 ? own.count() : timeout_of(inner_);
    return seconds > 0 ? seconds : HUGE_VAL;
  }

  const Group inner_;
  const std::shared_ptr<Gates> gates_;
  Gates::OfGroup& own_;
  const bool is_on_cpu_;
};

}  // namespace

Group make_gated(Group inner, std::shared_ptr<Gates> gates, Gates::OfGroup& own,
                 at::Device device) {
  return c10::make_intrusive<GatedGroup>(std::move(inner), std::move(gates), own, device);
}

double timeout_of(const Group& group) {
  try {
    return std::chrono::duration<double>(group->getBackendOptions()->timeout).count();
  } catch (const c10::Error&) {
    return 0;
  }
}

}  // namespace shardkeep::detail
