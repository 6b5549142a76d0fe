// What it takes to coordinate the saves, loads and gates of thousands of ranks. Its arguments are a
// directory that is new, and the parts to run, if not all.
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <fstream>

#include "reading/shares.h"
#include "support/simulated_hosts.h"
#include "support/simulated_job.h"

namespace shardkeep {
namespace {

constexpr int kLaterSaves = 7;
constexpr int kSimulatedHostsInAProcess = 256;
constexpr int kRealRanksInAProcess = 32;

double seconds_on(clockid_t clock) {
  timespec now{};
  ::clock_gettime(clock, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
}

struct Taken {
  double seconds = 0;
  double processor_seconds = 0;  // of this process
};

Taken time_of(const std::function<void()>& action) {
  const Taken before{seconds_on(CLOCK_MONOTONIC), seconds_on(CLOCK_PROCESS_CPUTIME_ID)};
  action();
  return {seconds_on(CLOCK_MONOTONIC) - before.seconds,
          seconds_on(CLOCK_PROCESS_CPUTIME_ID) - before.processor_seconds};
}

std::string spread(const std::vector<Taken>& all, double Taken::*which) {
  std::vector<double> figures;
  figures.reserve(all.size());
  for (const Taken& one : all) figures.push_back(one.*which);
  std::ranges::sort(figures);
  return fmt::format("{:.3f} ({:.3f} to {:.3f})", figures[figures.size() / 2], figures.front(),
                     figures.back());
}

double peak_megabytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  double kib = 0;
  status >> kib;
  return kib * 1024 / 1e6;
}

std::ptrdiff_t count_sockets() {
  const std::filesystem::directory_iterator all("/proc/self/fd");
  return std::count_if(begin(all), end(all), [](const auto& entry) { return entry.is_socket(); });
}

void in_processes(const std::vector<std::function<void()>>& parts) {
  std::fflush(stdout);
  for (const auto& part : parts) {
    if (::fork() != 0) continue;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    part();
    std::fflush(stdout);
    ::_exit(0);
  }
  for (int status = 0; ::wait(&status) > 0;) {
    if (status != 0) throw Error(SK_ERROR_INTERNAL, "a part of the job has failed");
  }
}

// Rank 0 has a process to itself, so that its figures are its own.
void run_job(SimulatedJob& job, const SimulatedJob::Layout& layout,
             const SimulatedJob::Script& script) {
  std::vector<std::function<void()>> parts{[&] { job.run_real_ranks(0, 1, script); }};
  for (int first = 1; first < layout.real_ranks(); first += kRealRanksInAProcess) {
    parts.emplace_back([&, first] {
      job.run_real_ranks(first, std::min(layout.real_ranks(), first + kRealRanksInAProcess),
                         script);
    });
  }
  for (int first = layout.real_hosts; first < layout.hosts; first += kSimulatedHostsInAProcess) {
    parts.emplace_back([&, first] {
      job.run_simulated_hosts(first, std::min(layout.hosts, first + kSimulatedHostsInAProcess));
    });
  }
  in_processes(parts);
}

// A simulated rank has about 300 MB, as each of 16,384 has of 405B weights with AdamW's state.
LargeModel model_for(const SimulatedJob::Layout& layout, bool has_equal_layers = true) {
  LargeModel model{1000, layout.ranks(), layout.real_ranks(), 1, 4, has_equal_layers};
  model.rows = 300'000'000 / model.bytes_of_a_row();
  return model;
}

void measure_saves(const Path& directory, const SimulatedJob::Layout& layout,
                   bool has_equal_layers = true) {
  SimulatedJob job(directory, layout, model_for(layout, has_equal_layers));
  run_job(job, layout, [&](SimulatedJob::Rank& rank) {
    std::vector<Taken> saves;
    std::vector<std::uint64_t> traffic;
    for (int save = 0; save <= kLaterSaves; ++save) {
      rank.barrier();
      saves.push_back(time_of([&] { rank.save(directory / std::to_string(save)); }));
      if (rank.number == 0) traffic.push_back(job.take_traffic());
    }
    if (rank.number != 0) return;
    const Taken first = saves.front();
    saves.erase(saves.begin());
    // Only simulated hosts count theirs.
    const auto show = [](std::uint64_t bytes) {
      return bytes > 0 ? fmt::format("{:.2f}", bytes / 1e6) : "";
    };
    fmt::print("| {} | {} | {} | {} | {:.2f} | {:.2f} | {} | {} | {} | {} | {} | {:.0f} |\n",
               layout.ranks(), layout.hosts, layout.real_ranks(), has_equal_layers ? 5 : 1000,
               first.seconds, first.processor_seconds, show(traffic.front()),
               spread(saves, &Taken::seconds), spread(saves, &Taken::processor_seconds),
               show(traffic.back()), count_sockets(), peak_megabytes());
    const Manifest manifest =
        read_manifest(posix_file_system(), directory / std::to_string(kLaterSaves));
    if (manifest.index.tensors.size() != 1000 || std::ssize(manifest.files) != layout.ranks()) {
      throw Error(SK_ERROR_INTERNAL, "the manifest is not whole");
    }
  });
  posix_file_system().remove(directory);
}

void print_head_of_saves() {
  std::puts(
      "\n| ranks | hosts | real keepers | shapes | first save, s | rank 0's processor, s | "
      "traffic, MB | later saves, s "
      "| rank 0's processor, s | traffic, MB | rank 0's sockets | its peak, MB |\n"
      "|---|---|---|---|---|---|---|---|---|---|---|---|");
}

// What a rank does between the choice of a checkpoint and its reads, with no verifying.
std::vector<WantedBox> plan_reads(
    Dispatcher& dispatcher, const Object& part,
    const std::function<const TensorInfo*(const std::string&)>& find) {
  std::vector<WantedBox> reads;
  for (const HeldPiece& piece : dispatcher.choose(part).plan_load(part))
    reads.push_back({find(piece.tensor->info.name), piece.view});
  return reads;
}

void measure_load_plan(const Path& directory) {
  constexpr int kLoaders = 1024;
  constexpr int kSampled = 32;
  const SimulatedJob::Layout layout{512, 8, 1, true};
  const LargeModel model = model_for(layout);
  SimulatedJob job(directory, layout, model);
  const Path saved = directory / "saved";
  run_job(job, layout, [&](SimulatedJob::Rank& rank) { rank.save(saved); });

  const std::int64_t rows = (model.first_row_of(model.ranks) + kLoaders - 1) / kLoaders;
  const auto part_of = [&](int rank) {
    return model.part(rank * rows, std::min(model.first_row_of(model.ranks), (rank + 1) * rows));
  };
  Dispatcher dispatcher(posix_file_system(), Config(), 0, kLoaders);
  std::vector<std::size_t> files;
  const Taken of_all = time_of([&] {
    const Manifest manifest = read_manifest(posix_file_system(), saved);
    const TensorsByName tensors(manifest.index, SK_ERROR_DAMAGED);
    const FileIndex index(manifest);
    for (int rank = 0; rank < kLoaders; ++rank) {
      FileRecords needed;
      for (const auto& [tensor, view] :
           plan_reads(dispatcher, part_of(rank),
                      [&](const std::string& name) { return tensors.find(name); })) {
        index.find(*tensor, view.box, needed);
      }
      files.push_back(needed.size());
    }
  });
  PosixStore store(posix_file_system());
  std::vector<Taken> of_one;
  for (int rank = 0; rank < kLoaders; rank += kLoaders / kSampled) {
    of_one.push_back(time_of([&] {
      const auto checkpoint = Checkpoint::hold(store, saved, false, Checkpoint::Extent::kAsNeeded);
      deal_files(checkpoint->manifest().files, layout.ranks(), kLoaders);
      checkpoint->open(rank, false, Checkpoint::Extent::kAsNeeded);
      checkpoint->expect(
          plan_reads(dispatcher, part_of(rank),
                     [&](const std::string& name) { return checkpoint->find(name); }),
          {0}, {});
    }));
  }
  const Taken with_all_headers =
      time_of([&] { Checkpoint::hold(store, saved, false)->open(0, false); });
  std::ranges::sort(files);
  fmt::print(
      "\n| saved by | loaded by | manifest, kB | all ranks' plans, s | one rank's, with its "
      "headers, s | with all headers, s | files a rank |\n"
      "|---|---|---|---|---|---|---|\n| {} | {} | {:.0f} | {:.2f} | {} | {:.1f} | {} ({} to {}) "
      "|\n",
      layout.ranks(), kLoaders, std::filesystem::file_size(saved / kManifestName) / 1e3,
      of_all.seconds, spread(of_one, &Taken::seconds), with_all_headers.seconds,
      files[files.size() / 2], files.front(), files.back());
  posix_file_system().remove(directory);
}

void measure_real_load(const Path& directory) {
  const SimulatedJob::Layout layout{128, 8, 128};
  SimulatedJob job(directory, layout, model_for(layout));
  run_job(job, layout, [&](SimulatedJob::Rank& rank) {
    std::ranges::fill(rank.memory(), rank.number);
    rank.save(directory / "saved");
    std::ranges::fill(rank.memory(), -1);
    rank.barrier();
    const Taken load = time_of([&] { rank.load(directory / "saved"); });
    if (std::ranges::count(rank.memory(), rank.number) != std::ssize(rank.memory())) {
      throw Error(SK_ERROR_INTERNAL, "the state has not come back");
    }
    if (rank.number != 0) return;
    fmt::print(
        "\nA whole load on {} real keepers takes {:.1f} s, and {:.3f} s of rank 0's processor.\n",
        layout.ranks(), load.seconds, load.processor_seconds);
  });
  posix_file_system().remove(directory);
}

void measure_gate(int count, int ranks_on_each) {
  constexpr int kGates = 50;
  const int ranks = count * ranks_on_each;
  SimulatedHosts hosts(SimulatedHosts::evenly(count, ranks_on_each));
  const std::vector<Gate::Group*> groups = group_of_all(hosts, ranks);
  pass_one_gate(hosts, groups);
  hosts.take_traffic();
  const Taken taken = time_of([&] {
    for (int gate = 0; gate < kGates; ++gate) pass_one_gate(hosts, groups);
  });
  const auto [messages, bytes] = hosts.take_traffic();
  hosts.post(0, Message{CountersQuery()});
  fmt::print("| {} | {} | {} | {:.1f} | {:.2f} | {} |\n", ranks, count, messages / kGates,
             bytes / 1e3 / kGates, taken.seconds * 1e3 / kGates, hosts.take_traffic().messages);
}

void run(const Path& directory, const Names& parts) {
  const auto is_wanted = [&](const char* part) {
    return parts.empty() || std::ranges::count(parts, part) > 0;
  };
  if (is_wanted("saves")) {
    print_head_of_saves();
    measure_saves(directory, {128, 8});
    measure_saves(directory, {1024, 1});
    measure_saves(directory, {128, 8}, false);
  }
  if (is_wanted("hosts")) {
    print_head_of_saves();
    measure_saves(directory, {2048, 8});
    measure_saves(directory, {2048, 1});
    measure_saves(directory, {256, 8});
  }
  if (is_wanted("keepers")) {
    print_head_of_saves();
    measure_saves(directory, {128, 8, 128});
    measure_real_load(directory);
  }
  if (is_wanted("plan")) measure_load_plan(directory);
  if (!is_wanted("gates")) return;
  std::puts(
      "\n| ranks | hosts | messages a gate | kB | work of all ranks, ms | messages a survey |");
  std::puts("|---|---|---|---|---|---|");
  for (const auto& [hosts, ranks_on_each] : {std::pair(16, 8), {128, 1}, {32, 32}, {128, 8}}) {
    measure_gate(hosts, ranks_on_each);
  }
}

}  // namespace
}  // namespace shardkeep

int main(int argc, char** argv) try {
  if (argc < 2)
    throw std::runtime_error("give a directory, and any of saves, hosts, keepers, plan and gates");
  // Each simulated host has a ZeroMQ context with its descriptors.
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &descriptors);
  shardkeep::run(shardkeep::absolute_path(argv[1]), {argv + 2, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
