#include "keeper/gather.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "keeper/plans.h"
#include "state/abi_state.h"
#include "state/copy.h"

namespace shardkeep {
namespace {

// What all ranks together send in one round, and the least that one does.
constexpr std::int64_t kRoundBytes = 16 << 20;
constexpr std::int64_t kLeastRankBytes = 256 << 10;

bool matches(const std::string& pattern, const std::string& name) {
  const std::string key(key_of(name));
  return key == pattern || ::fnmatch(pattern.c_str(), key.c_str(), 0) == 0;
}

Object select(Object object, const Names& patterns) {
  if (patterns.empty()) return object;
  // There may be as many plain keys as tensors.
  const std::set<std::string_view> keys(patterns.begin(), patterns.end());
  Names wild = patterns;
  std::erase_if(wild, [](const auto& one) { return one.find_first_of("*?[\\") == one.npos; });
  const auto is_wanted = [&](const std::string& name) {
    return keys.contains(key_of(name)) ||
           std::any_of(wild.begin(), wild.end(),
                       [&](const std::string& pattern) { return matches(pattern, name); });
  };
  // A tensor that is wanted only under an alias takes that name.
  std::map<std::string, std::string> renamed;
  std::vector<Alias> aliases;
  for (const Alias& alias : object.aliases) {
    if (!is_wanted(alias.name)) continue;
    if (is_wanted(alias.target)) {
      aliases.push_back(alias);
    } else if (const auto [first, added] = renamed.emplace(alias.target, alias.name); !added) {
      aliases.push_back({alias.name, first->second});
    }
  }
  for (Tensor& tensor : object.tensors) {
    if (renamed.contains(tensor.info.name)) tensor.info.name = renamed[tensor.info.name];
  }
  std::erase_if(object.tensors, [&](const Tensor& tensor) { return !is_wanted(tensor.info.name); });
  object.aliases = std::move(aliases);
  object.values.clear();
  return object;
}

void check_all_match(const Spec& spec, const Index& index) {
  std::set<std::string_view> keys;
  for (const TensorInfo& info : index.tensors) keys.insert(key_of(info.name));
  for (const std::string& pattern : spec.patterns) {
    if (keys.contains(pattern)) continue;
    const auto is_match = [&](const auto& entry) { return matches(pattern, entry.name); };
    if (std::none_of(index.tensors.begin(), index.tensors.end(), is_match) &&
        std::none_of(index.aliases.begin(), index.aliases.end(), is_match)) {
      throw Error(SK_ERROR_CALL,
                  "the pattern '{}' matches no tensor of '{}'; it must match a whole name, and * "
                  "stands for any text",
                  pattern, spec.object);
    }
  }
}

// Packs a rank's pieces, a bounded batch at a time.
class Packer {
 public:
  explicit Packer(const std::vector<HeldPiece>& pieces) : pieces_(pieces) {}

  bool done() const { return next_ == pieces_.size(); }

  void pack(std::int64_t room, Json& boxes, std::string& bytes) {
    while (!done()) {
      const View& view = pieces_[next_].view;
      const std::int64_t count =
          std::min(view.box.volume() - packed_, (room - std::ssize(bytes)) / view.element_bytes);
      if (count == 0) return;
      for (const Box& box : cut_flat_range(view.box, packed_, count)) {
        boxes.push_back(Json::array({pieces_[next_].tensor->info.name, box.offsets, box.sizes}));
      }
      const std::size_t at = bytes.size();
      bytes.resize(at + count * view.element_bytes);
      read_elements(view, packed_, count, reinterpret_cast<std::byte*>(bytes.data() + at));
      packed_ += count;
      if (packed_ == view.box.volume()) std::tie(next_, packed_) = std::pair(next_ + 1, 0);
    }
  }

 private:
  const std::vector<HeldPiece>& pieces_;
  std::size_t next_ = 0;
  std::int64_t packed_ = 0;
};

}  // namespace

void Gather::run() {
  const Spec& spec = talk_.spec();
  other_receivers_ = talk_.callers();
  if (spec.kind == RequestKind::kExport) {
    other_receivers_.resize(1);
    talk_.wait_for_others([&](const Request& other) {
      return other.spec.kind == RequestKind::kExport && other.id < talk_.id();
    });
  }
  receiving_ = std::erase(other_receivers_, talk_.rank()) > 0;

  Json changes;
  {
    const Names& tracked = talk_.mark().objects;
    const bool tracks = std::count(tracked.begin(), tracked.end(), spec.object) > 0;
    const Description state = talk_.own_state(tracks ? Names{spec.object} : Names{});
    const Object mine = tracks ? select(state.objects.at(0), spec.patterns) : Object{};
    const Object sharded = mine.only({SK_SPREAD_SHARDED});
    std::vector<PlannedObject> plan;
    if (tracks) {
      const Strategy& strategy = job_.dispatcher.choose(mine);
      plan.push_back({&sharded, strategy.name(), strategy.plan_save(sharded)});
    }
    const Index index = talk_.decide(report_plan(plan),
                                     [](const auto& all) { return Json(merge_plans(all).index); });

    const std::vector<HeldPiece> pieces = tracks ? plan[0].pieces : std::vector<HeldPiece>();
    if (receiving_) {
      open_sink(mine, index);
      for (const HeldPiece& piece : pieces) put(piece.tensor->info.name, piece.view);
    }
    exchange(other_receivers_.empty() ? std::vector<HeldPiece>() : pieces);
    changes = talk_.report_changes(state.objects);
  }
  const std::string config_json = export_ ? talk_.call()->config_json : "";
  talk_.release();
  talk_.decide(changes, [](const auto& all) {
    check_changes(all);
    return Json();
  });
  if (export_) export_->publish(config_json);
  export_.reset();
  talk_.conclude({}, [](const auto&) { return Json(); });
}

void Gather::open_sink(const Object& mine, const Index& sharded) {
  if (mine.has(SK_OBJECT_BOUND_TO_LAYOUT)) {
    throw Error(SK_ERROR_CALL, "'{}' has state that is not elementwise, which cannot be made whole",
                mine.name);
  }
  Index index;
  index.add(mine);
  index.merge(sharded, false);
  check_all_match(talk_.spec(), index);
  for (const TensorInfo& info : index.tensors) element_bytes_[info.name] = info.dtype.bytes;

  if (talk_.spec().kind == RequestKind::kExport) {
    if (index.tensors.empty()) throw Error(SK_ERROR_CALL, "'{}' has no tensors", mine.name);
    const std::uint64_t limit = talk_.call()->max_file_bytes;
    export_.emplace(job_.files, talk_.call()->directory, index,
                    limit > 0 ? limit : kMaxExportFileBytes);
  } else {
    const TensorsByName offered(index, SK_ERROR_CALL);
    const Origin origin{talk_.spec().step, talk_.ranks(), talk_.rank()};
    const ObjectInfo info{mine.name, mine.kind, mine.distributed_type};
    for (const Object& object :
         ask_for_destinations(talk_.call()->receiver, index, {info}, origin)) {
      for (const Tensor& tensor : object.tensors) {
        check_destination(offered.find(tensor.info.name), tensor);
        destinations_[tensor.info.name] = tensor.views;
      }
    }
  }
  for (const Tensor& tensor : mine.tensors) {
    if (tensor.spread == SK_SPREAD_SHARDED) continue;
    for (const View& view : tensor.views) put(tensor.info.name, view);
  }
}

void Gather::put(const std::string& name, const View& piece) {
  talk_.check();
  if (export_) return export_->put(name, piece);
  for (const View& destination : destinations_[name]) copy_shared(piece, destination);
}

void Gather::exchange(const std::vector<HeldPiece>& pieces) {
  const std::int64_t room = std::max(kLeastRankBytes, kRoundBytes / talk_.ranks());
  Packer packer(pieces);
  for (bool more = true; more;) {
    Json boxes = Json::array();
    std::string bytes;
    packer.pack(room, boxes, bytes);
    if (!bytes.empty()) talk_.send_data(other_receivers_, std::move(boxes), std::move(bytes));
    more = talk_.decide(packer.done(), [](const std::vector<Json>& all) {
      return Json(std::count(all.begin(), all.end(), Json(false)) > 0);
    });
    for (const Message& data : talk_.take_data()) receive(data);
  }
}

void Gather::receive(const Message& data) {
  auto* bytes = reinterpret_cast<std::byte*>(const_cast<char*>(data.payload->data()));
  for (const Json& box : data.fields.at("pieces")) {
    const std::string name = box.at(0);
    const View piece = View::packed(bytes, {box.at(1), box.at(2)}, element_bytes_.at(name));
    put(name, piece);
    bytes += piece.bytes();
  }
}

}  // namespace shardkeep
