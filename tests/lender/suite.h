// What every lender must do. The Python, libtorch and NCCL lenders each run it on all ranks.
#pragma once

#include <cstddef>

#include "shardkeep/lender.h"

// Returns the first error of the lender's. Otherwise `failures` gets a line for each wrong result.
// `copy` moves bytes between the host and the lender's device, after all that is queued there; it
// may be null for the host.
extern "C" SK_EXPORT sk_error* run_lender_suite(const sk_lender* lender, int rank, int ranks,
                                                void (*copy)(void*, const void*, std::size_t),
                                                char* failures, std::size_t room);
