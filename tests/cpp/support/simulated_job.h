// A job on many hosts, which reach rank 0 over TCP on loopback. The ranks of the first hosts are
// real keepers on threads, and the other hosts are simulated. The parts of a job may be in
// processes of their own, if those are forked after it is made.
#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <numeric>

#include "agent/cards.h"
#include "keeper/keeper.h"
#include "shardkeep/abi.hpp"
#include "state/abi_state.h"
#include "store/posix/posix_store.h"
#include "support/simulated_host.h"

namespace shardkeep {

class SimulatedJob {
 public:
  struct Layout {
    int hosts = 1;
    int ranks_on_each = 1;
    int real_hosts = 1;
    bool writes_headers = false;  // on the simulated hosts

    int ranks() const { return hosts * ranks_on_each; }
    int real_ranks() const { return real_hosts * ranks_on_each; }
  };

  // One real rank. It has one row of each tensor, or as many as it is told.
  class Rank {
   public:
    Rank(SimulatedJob& job, int number, const std::shared_ptr<Store>& store)
        : number(number),
          job_(job),
          memory_(job.model_.bytes_of_a_row() * job.rows_of_real_ranks / sizeof(float)),
          keeper(
              store,
              [&] {
                return Config{
                    .checkpoint_dir = job.directory_, .timeout_seconds = 600, .interface = "lo"};
              },
              trainer()) {
      keeper.track({"model"});
    }

    // Returns once the simulated ranks have heard of the commit too.
    void save(const Path& path) {
      keeper.save({.path = path}).wait();
      const int goal = ++saves_ * (job_.layout_.ranks() - job_.layout_.real_ranks());
      while (number == 0 && job_.shared_->tally.saves < goal)
        std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    void load(const Path& path) {
      const auto prepare = [](void* self, const sk_contents*, sk_state* state) -> sk_error* {
        state->objects.push_back(static_cast<Rank*>(self)->part());
        return nullptr;
      };
      sk_receiver receiver{sizeof(sk_receiver), 0, this, prepare};
      receiver.begin_again = [](void*) -> sk_error* { return nullptr; };
      keeper.load(path, std::nullopt, receiver);
    }
    std::vector<float>& memory() { return memory_; }
    // Of the real ranks.
    void barrier() const { ::pthread_barrier_wait(&job_.shared_->of_real_ranks); }

    const int number;

   private:
    Object part() {
      const std::int64_t rows = job_.rows_of_real_ranks;
      return job_.model_.part(number * rows, (number + 1) * rows,
                              reinterpret_cast<std::byte*>(memory_.data()));
    }

    Trainer trainer() {
      auto table = make_sized<sk_trainer>();
      table.rank = number;
      table.ranks = job_.layout_.ranks();
      table.context = this;
      table.all_gather = [](void* context, const void* own, std::uint64_t bytes,
                            void* all) -> sk_error* {
        const Rank& self = *static_cast<Rank*>(context);
        self.job_.all_gather(self, {static_cast<const char*>(own), bytes}, static_cast<char*>(all));
        return nullptr;
      };
      table.describe = [](void* self, const sk_query* query, sk_state* state,
                          std::uint64_t*) -> sk_error* {
        if (query->object_count == 0) return nullptr;
        const bool is_steady = (query->parts & SK_PART_STEADY) != 0;
        state->objects.push_back(is_steady ? static_cast<Rank*>(self)->part()
                                           : LargeModel{0}.part(0, 0));
        return nullptr;
      };
      table.log = [](void*, std::uint32_t, const char*) {};
      return Trainer(&table);
    }

    SimulatedJob& job_;
    std::vector<float> memory_;
    int saves_ = 0;

   public:
    Keeper keeper;
  };

  SimulatedJob(Path directory, Layout layout, LargeModel model)
      : directory_(std::move(directory)),
        layout_(layout),
        model_(model),
        shared_bytes_(sizeof(Shared) + layout.ranks() * kMostCardBytes),
        shared_(new (::mmap(nullptr, shared_bytes_, PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Shared) {
    pthread_barrierattr_t among_processes;
    ::pthread_barrierattr_init(&among_processes);
    ::pthread_barrierattr_setpshared(&among_processes, PTHREAD_PROCESS_SHARED);
    ::pthread_barrier_init(&shared_->of_real_ranks, &among_processes, layout.real_ranks());
    for (int host = layout.real_hosts; host < layout.hosts; ++host)
      keys_.push_back(KeyPair::make());
  }
  ~SimulatedJob() { ::munmap(shared_, shared_bytes_); }
  SimulatedJob(const SimulatedJob&) = delete;
  SimulatedJob& operator=(const SimulatedJob&) = delete;

  using Script = std::function<void(Rank&)>;
  using MakeStore = std::function<std::shared_ptr<Store>(int rank)>;

  // All parts at once, on threads.
  void run(const Script& script) {
    const std::jthread simulated([&] { run_simulated_hosts(layout_.real_hosts, layout_.hosts); });
    run_real_ranks(0, layout_.real_ranks(), script);
  }

  // These two return at the job's end.
  void run_real_ranks(int first, int end, const Script& script) {
    std::vector<std::jthread> threads;
    for (int number = first; number < end; ++number) {
      threads.emplace_back([&, number] {
        Rank rank(*this, number, make_store(number));
        script(rank);
        rank.barrier();
        // Simulated ranks never close.
        rank.keeper.close(layout_.real_hosts < layout_.hosts ? std::optional("it is over")
                                                             : std::nullopt);
        if (number == 0) shared_->stage = Stage::kOver;
      });
    }
  }

  void run_simulated_hosts(int first, int end) {
    std::vector<std::vector<SimulatedPlan>> plans(end - first);
    for (int rank = first * layout_.ranks_on_each; rank < end * layout_.ranks_on_each; ++rank) {
      const bool is_anew = plans[0].empty() || layout_.writes_headers;
      SimulatedPlan plan = is_anew ? SimulatedPlan(model_, rank, layout_.writes_headers)
                                   : plans[0][0].moved_to(rank);
      plans[rank / layout_.ranks_on_each - first].push_back(std::move(plan));
    }
    if (first < end) await(Stage::kListening);
    std::deque<SimulatedHost> hosts;
    for (int host = first; host < end; ++host) {
      auto [endpoint, token, key] = WireReader({shared_->address.data(), shared_->address.size()})
                                        .next<std::array<std::string, 3>>();
      hosts.emplace_back(Address{endpoint, token, key, keys_[host - layout_.real_hosts]},
                         host * layout_.ranks_on_each, std::move(plans[host - first]),
                         shared_->tally, heartbeat_seconds_among(layout_.hosts));
    }
    await(Stage::kOver);
  }

  // Of the simulated hosts, since the last call.
  std::uint64_t take_traffic() { return shared_->tally.bytes.exchange(0); }

  std::int64_t rows_of_real_ranks = 1;
  MakeStore make_store = [](int) { return std::make_shared<PosixStore>(posix_file_system()); };

 private:
  static constexpr std::size_t kMostCardBytes = 2048;
  enum class Stage { kStarting, kListening, kOver };

  // The cards follow it.
  struct Shared {
    pthread_barrier_t of_real_ranks;
    std::atomic<Stage> stage = Stage::kStarting;
    std::array<char, kMostCardBytes> address;
    SimulatedHost::Tally tally;
  };

  void await(Stage stage) const {
    while (shared_->stage < stage) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  // It puts each rank on its host. The simulated ones show a card like rank 0's.
  void all_gather(const Rank& rank, std::string_view own, char* all) {
    char* const cards = reinterpret_cast<char*>(shared_ + 1);
    const auto show = [&](int number, Card card) {
      const int host = number / layout_.ranks_on_each;
      if (card.host != 0) card.host = host + 1;
      if (host >= layout_.real_hosts && !card.public_key.empty())
        card.public_key = keys_[host - layout_.real_hosts].public_key;
      encode_card(card).copy(cards + number * own.size(), own.size());
    };
    const int end = rank.number == 0 ? layout_.ranks() : 0;
    Card card;
    FirstFailure only_its_length;
    bool is_whole = false;
    only_its_length.attempt([&] { card = decode_card(own), is_whole = true; });
    if (is_whole) {
      show(rank.number, card);
      if (rank.number == 0) note_address(card);
      card.terms.clear();
      for (int other = layout_.real_ranks(); other < end; ++other) show(other, card);
    } else {
      own.copy(cards + rank.number * own.size(), own.size());
      for (int other = layout_.real_ranks(); other < end; ++other)
        own.copy(cards + other * own.size(), own.size());
    }
    rank.barrier();
    std::copy_n(cards, layout_.ranks() * own.size(), all);
    rank.barrier();
  }

  void note_address(const Card& of_rank_0) {
    if (first_card_.terms.empty()) return void(first_card_ = of_rank_0);
    const std::array address{of_rank_0.terms, from_wire<Terms>(first_card_.terms).token,
                             first_card_.public_key};
    to_wire(address).copy(shared_->address.data(), shared_->address.size());
    shared_->stage = Stage::kListening;
  }

  const Path directory_;
  const Layout layout_;
  const LargeModel model_;
  const std::size_t shared_bytes_;
  Shared* const shared_;
  std::vector<KeyPair> keys_;  // of the simulated hosts
  Card first_card_;
};

}  // namespace shardkeep
