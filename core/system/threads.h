// The limit on threads, as `ulimit -u` or a container sets it.
#pragma once

namespace shardkeep {

// Throws an Error with SK_ERROR_IO unless a keeper's can be started. ZeroMQ aborts without its own.
void require_threads_for_a_keeper();

}  // namespace shardkeep
