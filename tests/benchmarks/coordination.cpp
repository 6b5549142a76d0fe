// What it takes to coordinate the saves and the gates of 1,024 ranks. Its argument is a directory
// that is new.
#include <sys/resource.h>

#include <algorithm>
#include <chrono>

#include "support/simulated_hosts.h"
#include "support/simulated_job.h"

namespace shardkeep {
namespace {

constexpr int kRanks = 1024;
constexpr int kCachedSaves = 7;

void measure(const Path& directory, int tensors) {
  SimulatedJob job(directory, kRanks, tensors);
  std::vector<double> seconds;
  std::vector<std::uint64_t> bytes;
  for (int save = 0; save <= kCachedSaves; ++save) {
    const auto began = std::chrono::steady_clock::now();
    bytes.push_back(job.save(directory / std::to_string(save)));
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
    const Manifest manifest = read_manifest(posix_file_system(), directory / std::to_string(save));
    if (std::ssize(manifest.index.tensors) != tensors || manifest.files.size() != kRanks) {
      throw Error(SK_ERROR_INTERNAL, "the manifest is not whole");
    }
  }
  std::sort(seconds.begin() + 1, seconds.end());
  fmt::print("| {} | {:.2f} | {:.1f} | {:.2f} ({:.2f} to {:.2f}) | {:.2f} |\n", tensors, seconds[0],
             bytes[0] / 1e6, seconds[1 + kCachedSaves / 2], seconds[1], seconds.back(),
             bytes.back() / 1e6);
}

void measure_gate(int count, int ranks_on_each) {
  constexpr int kGates = 50;
  const int ranks = count * ranks_on_each;
  SimulatedHosts hosts(SimulatedHosts::evenly(count, ranks_on_each));
  const std::vector<Gate::Group*> groups = group_of_all(hosts, ranks);
  pass_one_gate(hosts, groups);
  hosts.take_traffic();
  const auto began = std::chrono::steady_clock::now();
  for (int gate = 0; gate < kGates; ++gate) pass_one_gate(hosts, groups);
  const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - began;
  const auto [messages, bytes] = hosts.take_traffic();
  hosts.post(0, Message{CountersQuery()});
  fmt::print("| {} | {} | {} | {:.1f} | {:.2f} | {} |\n", ranks, count, messages / kGates,
             bytes / 1e3 / kGates, taken.count() / kGates, hosts.take_traffic().messages);
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("give a directory");
  // Each simulated rank has a ZeroMQ context with its descriptors.
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &descriptors);

  std::puts("| tensors a rank | first save, s | its traffic, MB | later saves, s | traffic, MB |");
  std::puts("|---|---|---|---|---|");
  for (const int tensors : {100, 1000}) {
    shardkeep::measure(shardkeep::absolute_path(argv[1]) / std::to_string(tensors), tensors);
  }
  std::puts(
      "\n| ranks | hosts | messages a gate | kB | work of all ranks, ms | messages a survey |");
  std::puts("|---|---|---|---|---|---|");
  for (const auto& [hosts, ranks_on_each] : {std::pair(16, 8), {128, 1}, {32, 32}, {128, 8}}) {
    shardkeep::measure_gate(hosts, ranks_on_each);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
