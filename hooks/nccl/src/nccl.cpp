#include "shardkeep/nccl.h"

#include <exception>

#include "lender.h"
#include "shardkeep/abi.hpp"

using shardkeep::nccl::Lender;

struct sk_nccl {
  Lender lender;
  sk_lender table = shardkeep::make_sized<sk_lender>();
};

namespace {

template <typename Action>
sk_error* catch_errors(const Action& action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return sk_error_create(SK_ERROR_TRAINER, error.what());
  }
}

template <auto kMethod, typename... Arguments>
sk_error* lent(void* lender, Arguments... arguments) {
  return catch_errors([&] { (static_cast<Lender*>(lender)->*kMethod)(arguments...); });
}

}  // namespace

sk_error* sk_nccl_create(ncclComm_t communicator, cudaStream_t stream, sk_nccl** nccl) {
  return catch_errors([&] {
    *nccl = new sk_nccl{{communicator, stream}};
    sk_lender& table = (*nccl)->table;
    table.context = &(*nccl)->lender;
    table.allocate = lent<&Lender::allocate>;
    table.set_resident = lent<&Lender::set_resident>;
    table.copy = lent<&Lender::copy>;
    table.split = lent<&Lender::split>;
    table.all_reduce = lent<&Lender::all_reduce>;
    table.all_gather = lent<&Lender::all_gather>;
    table.reduce_scatter = lent<&Lender::reduce_scatter>;
    table.is_done = lent<&Lender::is_done>;
    table.wait = lent<&Lender::wait>;
    table.any = lent<&Lender::any>;
    table.broadcast = lent<&Lender::broadcast>;
    table.reduce = lent<&Lender::reduce>;
    table.all_gather_uneven = lent<&Lender::all_gather_uneven>;
    table.all_to_all = lent<&Lender::all_to_all>;
    table.scale = lent<&Lender::scale>;
    table.add = lent<&Lender::add>;
    table.quantize = lent<&Lender::quantize>;
    table.dequantize = lent<&Lender::dequantize>;
    table.locate = lent<&Lender::locate>;
  });
}

void sk_nccl_destroy(sk_nccl* nccl) { delete nccl; }

sk_error* sk_nccl_all_gather(sk_nccl* nccl, const void* mine, uint64_t bytes, void* all) {
  return lent<&Lender::gather_from_hosts>(&nccl->lender, mine, bytes, all);
}

sk_error* sk_nccl_use_gates(sk_nccl* nccl, sk_keeper* keeper, const char* name, double seconds) {
  return lent<&Lender::use_gates>(&nccl->lender, keeper, name, seconds);
}

const sk_lender* sk_nccl_lender(const sk_nccl* nccl) { return &nccl->table; }

void* sk_nccl_address(const sk_nccl* nccl, const sk_span* span) {
  return nccl->lender.address(*span);
}
