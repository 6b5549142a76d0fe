#include "ops/save/orders.h"

#include <algorithm>

#include "export/export_plan.h"

namespace shardkeep {
namespace {

constexpr std::string_view kOrderStart = SK_ORDER_START;
constexpr std::uint64_t kMaxOrderBytes = 4096;

// By their paths within the draft. A hook may have moved or copied one.
std::map<Path, std::string> find_orders(Files& files, const Path& draft) {
  std::map<Path, std::string> orders;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(draft)) {
    if (entry.is_symlink() || !entry.is_regular_file() || entry.file_size() > kMaxOrderBytes)
      continue;
    const std::string text = read_whole_file(files, entry.path(), kMaxOrderBytes);
    if (!text.starts_with(kOrderStart)) continue;
    orders[entry.path().lexically_relative(draft)] = text.substr(kOrderStart.size());
  }
  return orders;
}

// Where its elements begin in the stored tensor, which it takes in their order.
std::pair<const TensorInfo*, std::int64_t> origin_of(const Conversion& source) {
  if (source.is_stored()) return {&source.info, 0};
  if (source.joined_along ||
      !View{nullptr, Box::whole(source.info.shape), source.strides}.is_packed()) {
    throw Error(SK_ERROR_CALL, "a file was ordered that would rearrange {}", source.info.name);
  }
  const auto [tensor, begin] = origin_of(source.parts[0]);
  return {tensor, begin + source.offset};
}

}  // namespace

Orders::Orders(Files& files, const Path& draft, const State& state, Roles& roles) : plan_{draft} {
  for (const auto& [path, text] : find_orders(files, draft)) {
    try {
      take(path, parse_json(text, SK_ERROR_CALL), state, roles);
    } catch (const Json::exception& error) {
      throw Error(SK_ERROR_CALL, "the order for {} is malformed ({})", path.string(), error.what());
    }
    files.remove(draft / path);
  }
  choose_stored();
}

void Orders::take(const Path& path, const Json& order, const State& state, Roles& roles) {
  const std::string name = order.at("object");
  const auto role =
      std::ranges::find(roles.objects, name, [](const Role& one) { return one.info.name; });
  if (role == roles.objects.end()) {
    throw Error(SK_ERROR_CALL, "{} is to have '{}', which the save leaves out", path.string(),
                name);
  }
  const Object& object = *std::ranges::find(state, name, &Object::name);
  Index index;
  index.add(object);
  const ExportFolder folder = plan_export(index, name, order.value("submodule", "")).at(0);
  std::map<std::string_view, const Conversion*> sources;
  for (const auto& [info, source] : folder.tensors) sources[info.name] = &source;

  std::vector<Header> headers = divide(folder, order.at("max_file_bytes"));
  const std::string stem = path.stem();
  Names names;
  std::map<std::string, std::size_t> file_of_key;
  std::uint64_t tensor_bytes = 0;
  for (Header& header : headers) {
    names.push_back(headers.size() == 1
                        ? path.filename().string()
                        : numbered_file_name(stem, names.size() + 1, headers.size()));
    JointFile& file = plan_.files.emplace_back(JointFile{path.parent_path() / names.back()});
    // So a script that saves the same model there again leaves the checkpoint whole.
    file.bytes = (headers_[file.path] = encode_header_as_stock(header)).size();
    for (const StoredPiece& piece : header.pieces) {
      file_of_key[piece.name] = names.size() - 1;
      file.bytes += piece.bytes();
      tensor_bytes += piece.bytes();
      if (piece.bytes() == 0) continue;
      const auto [tensor, begin] = origin_of(*sources.at(piece.name));
      file.ranges.push_back({tensor->name, begin, piece.box.volume(), piece.offset});
      elements_[tensor->name] = element_count(tensor->shape);
    }
  }
  for (const Tensor& tensor : object.tensors) {
    if (tensor.frozen && elements_.contains(tensor.info.name)) role->info.without_frozen = false;
  }
  // Without one, a server would also load the data files that lie beside a model's.
  if (headers.size() > 1 || !(path.has_parent_path() || order.value("is_adapter", false))) {
    indexes_[path.parent_path() / index_file_name(stem)] =
        encode_index(file_of_key, names, tensor_bytes);
  }
}

// A tensor may be there in several ranges, as experts are, or several times, as tied weights are.
void Orders::choose_stored() {
  using Placed = std::pair<std::size_t, const JointFile::Range*>;
  std::map<std::pair<std::string_view, std::int64_t>, Placed> by_start;
  for (const JointFile& file : plan_.files) {
    for (const JointFile::Range& range : file.ranges) {
      by_start.try_emplace({range.tensor, range.begin}, stored_.size(), &range);
    }
    stored_.push_back({file.path, file.bytes});
  }
  for (const auto& [tensor, elements] : elements_) {
    std::vector<Placed> chain;
    std::int64_t end = 0;
    while (by_start.contains({tensor, end})) {
      end += chain.emplace_back(by_start.at({tensor, end})).second->count;
    }
    if (end != elements) continue;
    plan_.complete.insert(tensor);
    for (const auto& [file, range] : chain) stored_[file].ranges.push_back(*range);
  }
}

void Orders::write_indexes(Files& files) const {
  for (const auto& [path, text] : indexes_) {
    if (!files.status(plan_.draft / path)) write_whole_file(files, plan_.draft / path, text);
  }
}

}  // namespace shardkeep
