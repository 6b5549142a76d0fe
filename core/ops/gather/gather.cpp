#include "ops/gather/gather.h"

#include <algorithm>

#include "ops/rounds/plan_rounds.h"
#include "ops/rounds/replica_rounds.h"
#include "state/abi_state.h"
#include "state/batches.h"
#include "state/copy.h"
#include "state/own_replicas.h"
#include "state/patterns.h"

namespace shardkeep {
namespace {

// What all ranks together send in one round, and the least that one does.
constexpr std::int64_t kRoundBytes = 16 << 20;
constexpr std::int64_t kLeastRankBytes = 256 << 10;

// Among an export's patterns, it asks for the layout that the object's value gives.
bool asks_for_layout(const Spec& spec) {
  return spec.kind == RequestKind::kExport &&
         std::count(spec.patterns.begin(), spec.patterns.end(), kExportKey) > 0;
}

Names patterns_of_tensors(const Spec& spec) {
  Names patterns = spec.patterns;
  if (asks_for_layout(spec)) std::erase(patterns, kExportKey);
  return patterns;
}

Object select(Object object, const Spec& spec) {
  const Names patterns = patterns_of_tensors(spec);
  const KeyPatterns wanted(patterns);
  std::erase_if(object.values, [&](const Value& value) {
    if (key_of(value.name) == kExportKey) return !asks_for_layout(spec);
    return !patterns.empty() && !(is_inner_name(value.name) && wanted.match(value.name));
  });
  if (patterns.empty()) return object;
  // A tensor that is wanted only under an alias takes that name.
  std::map<std::string, std::string> renamed;
  std::vector<Alias> aliases;
  for (const Alias& alias : object.aliases) {
    if (!wanted.match(alias.name)) continue;
    if (wanted.match(alias.target)) {
      aliases.push_back(alias);
    } else if (const auto [first, added] = renamed.emplace(alias.target, alias.name); !added) {
      aliases.push_back({alias.name, first->second});
    }
  }
  for (Tensor& tensor : object.tensors) {
    if (renamed.contains(tensor.info.name)) tensor.info.name = renamed[tensor.info.name];
  }
  std::erase_if(object.tensors,
                [&](const Tensor& tensor) { return !wanted.match(tensor.info.name); });
  object.aliases = std::move(aliases);
  return object;
}

BatchedReader reader_of(const std::vector<HeldPiece>& pieces) {
  std::vector<const View*> views;
  views.reserve(pieces.size());
  for (const HeldPiece& piece : pieces) views.push_back(&piece.view);
  return BatchedReader(std::move(views));
}

// Packs a rank's pieces, a bounded batch at a time.
class Packer {
 public:
  explicit Packer(const std::vector<HeldPiece>& pieces)
      : pieces_(pieces), reader_(reader_of(pieces)) {}

  bool done() const { return next_ == pieces_.size(); }

  void pack(std::int64_t room, std::vector<TensorPieces::Piece>& boxes, std::string& bytes) {
    while (!done()) {
      if (view_ == nullptr) view_ = &reader_.next();
      const View& view = *view_;
      const std::int64_t count =
          std::min(view.box.volume() - packed_, (room - std::ssize(bytes)) / view.element_bytes);
      if (count == 0) return;
      for (const Box& box : cut_flat_range(view.box, packed_, count)) {
        boxes.push_back({pieces_[next_].tensor->info.name, box.offsets, box.sizes});
      }
      const std::size_t at = bytes.size();
      bytes.resize(at + count * view.element_bytes);
      read_elements(view, packed_, count, reinterpret_cast<std::byte*>(bytes.data() + at));
      packed_ += count;
      if (packed_ < view.box.volume()) continue;
      ++next_;
      view_ = nullptr;
      packed_ = 0;
    }
  }

 private:
  const std::vector<HeldPiece>& pieces_;
  BatchedReader reader_;
  std::size_t next_ = 0;
  const View* view_ = nullptr;  // of that piece, once it has been read
  std::int64_t packed_ = 0;
};

}  // namespace

void Gather::run() {
  const Spec& spec = rounds_.spec();
  other_receivers_ = rounds_.callers();
  if (spec.kind == RequestKind::kExport) {
    other_receivers_.resize(1);
    rounds_.wait_for_others([&](const Request& other) {
      return other.spec.kind == RequestKind::kExport && other.id < rounds_.id();
    });
  }
  receiving_ = std::erase(other_receivers_, rounds_.rank()) > 0;

  Changes changes;
  {
    const Names& tracked = rounds_.mark().objects;
    const bool tracks = std::count(tracked.begin(), tracked.end(), spec.object) > 0;
    const Description state = rounds_.own_state(tracks ? Names{spec.object} : Names{});
    State selected{tracks ? select(state.objects.at(0), spec) : Object{}};
    if (!rounds_.decide(!has_replicas_to_find(selected), are_all_true)) {
      KnownHolders holders;
      settle_replicas(rounds_, selected, holders, job_.config.checks_replicas);
    }
    set_later_replicas_aside(selected[0]);
    // A rank's own copy of a split object's buffer would come on top of its first holder's.
    const bool is_split = selected[0].has(SK_OBJECT_SPLIT);
    const Object mine = is_split ? selected[0].only({SK_SPREAD_SHARDED}) : selected[0];
    const Object sharded = mine.only({SK_SPREAD_SHARDED});
    std::vector<PlannedObject> plan;
    if (tracks) {
      const Strategy& strategy = job_.dispatcher.choose(mine);
      plan.push_back({&sharded, strategy.name(), strategy.plan_save(sharded)});
    }
    const Index index = decide_on_plans(rounds_, OwnPlan(plan), [](MergedPlans all) {
                          return std::move(all.index);
                        }).first;

    const std::vector<HeldPiece> pieces = tracks ? plan[0].pieces : std::vector<HeldPiece>();
    if (receiving_) {
      open_sink(mine, index);
      put_own(pieces);
    }
    exchange(other_receivers_.empty() ? std::vector<HeldPiece>() : pieces);
    changes = rounds_.report_changes(state.objects);
  }
  rounds_.release();
  rounds_.decide(changes, check_changes);
  if (export_) export_->publish();
  export_.reset();
  rounds_.conclude();
}

void Gather::open_sink(const Object& mine, const Index& sharded) {
  if (mine.has(SK_OBJECT_BOUND_TO_LAYOUT)) {
    throw Error(SK_ERROR_CALL,
                "'{}' has state that is not elementwise, which cannot be made whole; save it in a "
                "checkpoint instead",
                mine.name);
  }
  Index index;
  index.add(mine);
  std::set<std::string> names;
  const auto is_again = [&](const auto& entry) { return !names.insert(entry.name).second; };
  std::erase_if(index.tensors, is_again);
  std::erase_if(index.aliases, is_again);
  index.merge(sharded, false);
  KeyPatterns(patterns_of_tensors(rounds_.spec())).check_all_match(index, "'" + mine.name + "'");
  for (const TensorInfo& info : index.tensors) {
    element_bytes_[info.name] = info.dtype.bytes;
    received_.of += info.bytes();
  }

  if (rounds_.spec().kind == RequestKind::kExport) {
    open_export(index);
  } else {
    const TensorsByName offered(index, SK_ERROR_CALL);
    const Origin origin{rounds_.spec().step, rounds_.ranks(), rounds_.rank()};
    const ObjectInfo info{mine.name, mine.kind, mine.distributed_type};
    for (const Object& object :
         ask_for_destinations(rounds_.call()->receiver, index, {info}, origin)) {
      for (const Tensor& tensor : object.tensors) {
        check_destination(offered.find(tensor.info.name), tensor);
        destinations_[tensor.info.name] = tensor.views;
      }
    }
  }
  std::vector<HeldPiece> unsharded;
  for (const Tensor& tensor : mine.tensors) {
    if (tensor.spread == SK_SPREAD_SHARDED) continue;
    for (const View& view : tensor.views) unsharded.push_back({&tensor, view});
  }
  put_own(unsharded);
}

void Gather::open_export(const Index& index) {
  const Call& call = *rounds_.call();
  ExportPlan plan = plan_export(index, rounds_.spec().object);
  if (!call.config_json.empty()) plan[0].configs[kModelConfig] = call.config_json;
  if (const auto rivals = find_rival_files(job_.files, call.directory, plan)) {
    // Bare weights are what a framework's own save_model() writes, wherever it is told to.
    if (!rounds_.spec().patterns.empty() || !call.config_json.empty()) {
      throw Error(SK_ERROR_CALL, "{}", *rivals);
    }
    rounds_.trainer().log(SK_LOG_WARNING, *rivals);
  }
  export_.emplace(posix_file_system(), call.directory, plan,
                  call.max_file_bytes > 0 ? call.max_file_bytes : kMaxExportFileBytes,
                  job_.store->bucket_at(call.directory));
}

void Gather::put_own(const std::vector<HeldPiece>& pieces) {
  BatchedReader reader = reader_of(pieces);
  for (const HeldPiece& piece : pieces) put(piece.tensor->info.name, reader.next());
}

void Gather::put(const std::string& name, const View& piece) {
  rounds_.check();
  received_.bytes += piece.bytes();
  rounds_.report_work(received_);
  if (export_) return export_->put(name, piece);
  for (const View& destination : destinations_[name]) copy_shared(piece, destination);
}

void Gather::exchange(const std::vector<HeldPiece>& pieces) {
  const std::int64_t room = std::max(kLeastRankBytes, kRoundBytes / rounds_.ranks());
  Packer packer(pieces);
  for (bool more = true; more;) {
    TensorPieces sent{other_receivers_};
    std::string bytes;
    packer.pack(room, sent.pieces, bytes);
    if (!bytes.empty()) rounds_.send_pieces(std::move(sent), std::move(bytes));
    more = !rounds_.decide(packer.done(), are_all_true);
    for (const Message& data : rounds_.take_pieces()) receive(data);
  }
}

void Gather::receive(const Message& data) {
  auto* bytes = reinterpret_cast<std::byte*>(const_cast<char*>(data.payload->data()));
  for (const auto& [name, offsets, sizes] : data.as<TensorPieces>().pieces) {
    const View piece = View::packed(bytes, {offsets, sizes}, element_bytes_.at(name));
    put(name, piece);
    bytes += piece.bytes();
  }
}

}  // namespace shardkeep
