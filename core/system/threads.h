// What the system allows our threads, and how it schedules them.
#pragma once

namespace shardkeep {

// Throws an Error with SK_ERROR_IO unless a keeper's can be started. ZeroMQ aborts without its own.
void require_threads_for_a_keeper();

// Lets a thread that waits for this core go first, and from now on takes no core from one on
// waking. Its share of the processor stays the same.
void run_in_background();

}  // namespace shardkeep
