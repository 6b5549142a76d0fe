#include "reading/read.h"

#include <atomic>
#include <thread>

#include "reading/checkpoint.h"
#include "state/abi_state.h"
#include "store/catalog.h"

namespace shardkeep {
namespace {

Path find_newest(Files& files, const Path& path) {
  try {
    return Catalog(files).resolve(path).front().path;
  } catch (const Error& error) {
    if (error.code() == SK_ERROR_IO) throw;
    throw Error(SK_ERROR_ABSENT, "{}", error.what());
  }
}

void throw_if_any(const Names& damage) {
  if (!damage.empty()) throw Error(SK_ERROR_DAMAGED, "{}", list_names(damage, 4));
}

// Any thread may ask, but only the caller's polls the receiver.
class Interrupt {
 public:
  explicit Interrupt(const sk_receiver& receiver) : receiver_(receiver) {}

  bool has_come() {
    const bool polls = receiver_.interrupted != nullptr && std::this_thread::get_id() == caller_;
    if (polls && !has_come_ && receiver_.interrupted(receiver_.context) != 0) has_come_ = true;
    return has_come_;
  }

 private:
  const sk_receiver receiver_;
  const std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<bool> has_come_ = false;
};

void read_once(Store& store, const Path& path, std::optional<int> rank, const sk_receiver& receiver,
               Interrupt& interrupt, bool& has_offered) {
  const Path newest = find_newest(store.files(), path);
  try {
    const std::unique_ptr<Checkpoint> held = Checkpoint::hold(store, newest);
    Checkpoint& checkpoint = *held;
    const Manifest& manifest = checkpoint.manifest();
    if (rank && *rank >= manifest.ranks) {
      throw Error(SK_ERROR_CALL, "there is no rank {} among its {}; give a lower one", *rank,
                  manifest.ranks);
    }
    const bool checks_late = (receiver.flags & SK_RECEIVER_READS_PART) != 0;
    throw_if_any(checks_late || checkpoint.is_read_by_range() ? checkpoint.check_sizes(false)
                                                              : checkpoint.check_files(0, 1));
    checkpoint.open(rank, true,
                    checks_late ? Checkpoint::Extent::kAsNeeded : Checkpoint::Extent::kAll);
    if (std::exchange(has_offered, true)) begin_again(receiver);
    const Origin origin{manifest.step, manifest.ranks, rank.value_or(0), manifest.id};
    std::vector<WantedBox> reads;
    for (const Object& object :
         ask_for_destinations(receiver, checkpoint.index(), manifest.objects, origin)) {
      for (const Tensor& tensor : object.tensors) {
        const TensorInfo* stored = checkpoint.find(tensor.info.name);
        check_destination(stored, tensor);
        for (const View& view : tensor.views) reads.push_back({stored, view});
      }
    }
    if (checks_late && !checkpoint.is_read_by_range()) {
      throw_if_any(checkpoint.check_files_of(reads, rank));
    }
    constexpr std::size_t kRoom = 96 << 20;
    const auto on_wait = [&](auto, auto) {
      if (interrupt.has_come()) throw Error(SK_ERROR_INTERRUPTED, "the wait was interrupted");
    };
    for (const auto& [tensor, view] : checkpoint.expect(reads, {kRoom}, on_wait)) {
      checkpoint.read(*tensor, view);
    }
    checkpoint.check_unchanged();
  } catch (const Error& error) {
    throw error.within(
        fmt::format("{} {}", newest.string(),
                    error.code() == SK_ERROR_DAMAGED ? "is damaged" : "cannot be read"));
  }
}

}  // namespace

void begin_again(const sk_receiver& receiver) {
  if (receiver.begin_again == nullptr) {
    throw Error(SK_ERROR_IO, "the checkpoint was removed or changed while it was read; try again");
  }
  throw_if_failed(receiver.begin_again(receiver.context));
}

void read_checkpoint(Store& store, const Path& path, std::optional<int> rank,
                     const sk_receiver& receiver) {
  const auto interrupt = std::make_shared<Interrupt>(receiver);
  store.hurry_if([interrupt] { return interrupt->has_come(); });
  store.check_path(path);
  bool has_offered = false;
  retry_if_taken_away([&] { read_once(store, path, rank, receiver, *interrupt, has_offered); });
}

}  // namespace shardkeep
