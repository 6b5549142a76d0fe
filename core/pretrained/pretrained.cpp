#include "pretrained/pretrained.h"

#include "format/bundle.h"

#include <algorithm>

#include "export/export_names.h"
#include "numbers/cast.h"
#include "state/copy.h"
#include "store/catalog.h"

namespace shardkeep {
namespace {

constexpr std::int64_t kRunElements = 1 << 18;

void for_each_run(const Box& box, const std::function<void(const Box&)>& visit) {
  for (std::int64_t at = 0; at < box.volume(); at += kRunElements) {
    std::ranges::for_each(cut_flat_range(box, at, std::min(kRunElements, box.volume() - at)),
                          visit);
  }
}

}  // namespace

bool has_model_files(Files& files, const Path& directory) {
  const Names names = files.list(directory);
  return std::ranges::any_of(kWeightStems, [&](std::string_view stem) {
    return !is_adapter_stem(stem) && (std::ranges::binary_search(names, single_file_name(stem)) ||
                                      std::ranges::binary_search(names, index_file_name(stem)));
  });
}

bool is_pretrained(Files& files, const Path& path) {
  if (files.status(path / kManifestName)) return false;
  const std::optional<FileStatus> status = files.status(path);
  if (!status) return false;
  const std::string name = path.filename();
  if (!status->is_directory) {
    return is_weight_set_name(name) && !is_data_file_name(name) && !is_bundle(files, path, *status);
  }
  Catalog catalog(files);
  return has_model_files(files, path) && !catalog.look_at(path) && !catalog.has_any(path);
}

Pretrained::Pretrained(WeightSet set, std::string object, Files& files)
    : set_(std::move(set)), object_(std::move(object)), files_(files) {
  for (const WeightSet::Tensor& tensor : set_.tensors) {
    const StoredPiece& piece = tensor.piece;
    const TensorInfo info{object_ + '/' + piece.name, piece.dtype, piece.box.sizes};
    index_.tensors.push_back(info);
    stored_[info.name] = &tensor;
    sources_[info.name] = {info};
  }
  for (const auto& [key, kept] : set_.ties) {
    index_.aliases.push_back({object_ + '/' + key, object_ + '/' + kept});
  }
  by_name_.emplace(index_, SK_ERROR_DAMAGED);
}

void Pretrained::convert(const Json& sources) {
  Index index;
  std::map<std::string, Conversion> converted;
  for (const Json& pair : sources) {
    const std::string name = object_ + '/' + pair.at(0).get<std::string>();
    std::optional<Conversion> source = read_conversion(
        pair.at(1), [&](const std::string& key) { return find(object_ + '/' + key); });
    if (!source) throw Error(SK_ERROR_CALL, "the source of {} is not in {}", name, path().string());
    index.tensors.push_back({name, source->info.dtype, source->info.shape});
    converted[name] = std::move(*source);
  }
  index_ = std::move(index);
  sources_ = std::move(converted);
  by_name_.emplace(index_, SK_ERROR_CALL);
}

void Pretrained::suit(Object& destination) {
  const auto given = std::ranges::find(destination.values, object_ + "/@sources", &Value::name);
  if (given != destination.values.end()) {
    convert(parse_value(*given));
    destination.values.erase(given);
  }
  std::set<std::string> tied;
  for (const Alias& alias : destination.aliases) {
    const TensorInfo* one = find(alias.name);
    const TensorInfo* other = find(alias.target);
    if (one == nullptr || other == nullptr || one == other || !are_equal(*one, *other)) continue;
    if (tied.insert(one->name).second) index_.aliases.push_back({one->name, other->name});
  }
  std::erase_if(index_.tensors, [&](const TensorInfo& one) { return tied.contains(one.name); });
  std::map<std::string_view, DType> wanted;
  for (const Tensor& tensor : destination.tensors)
    wanted.emplace(tensor.info.name, tensor.info.dtype);
  for (TensorInfo& info : index_.tensors) {
    const auto own = wanted.find(info.name);
    if (own != wanted.end() && is_castable(info.dtype) && is_castable(own->second))
      info.dtype = own->second;
  }
  by_name_.emplace(index_, SK_ERROR_CALL);
}

bool Pretrained::are_equal(const TensorInfo& one, const TensorInfo& other) {
  bool is_equal = one.dtype == other.dtype && one.shape == other.shape;
  for_each_run(Box::whole(one.shape), [&](const Box& run) {
    const auto bytes_of = [&](const TensorInfo& tensor) {
      std::vector<std::byte> bytes(run.volume() * tensor.dtype.bytes);
      read(tensor, View::packed(bytes.data(), run, tensor.dtype.bytes));
      return bytes;
    };
    is_equal = is_equal && bytes_of(one) == bytes_of(other);
  });
  return is_equal;
}

void Pretrained::read(const TensorInfo& tensor, const View& destination) {
  if (destination.device != nullptr) {
    return fill_view(destination, [&](const View& part) { read(tensor, part); });
  }
  const Conversion& source = sources_.at(tensor.name);
  const DType& from = source.info.dtype;
  const ReadBox read_box = std::bind_front(&Pretrained::read_stored, this);
  if (from == tensor.dtype) return read_converted(source, destination, read_box);
  std::vector<std::byte> stored;
  std::vector<std::byte> cast;
  for_each_run(destination.box, [&](const Box& run) {
    stored.resize(run.volume() * from.bytes);
    cast.resize(run.volume() * tensor.dtype.bytes);
    read_converted(source, View::packed(stored.data(), run, from.bytes), read_box);
    cast_numbers(from, stored.data(), run.volume(), tensor.dtype, cast.data());
    copy_shared(View::packed(cast.data(), run, tensor.dtype.bytes), destination);
  });
}

void Pretrained::read_stored(const TensorInfo& stored, const View& destination) {
  const auto& [file, piece] = *stored_.at(stored.name);
  if (!input_ || open_file_ != file) input_ = files_.open(set_.files[file]);
  open_file_ = file;
  read_piece(*input_, piece, destination);
}

}  // namespace shardkeep
