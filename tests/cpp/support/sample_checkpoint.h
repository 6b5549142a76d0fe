// A small checkpoint with every kind of file, saved as rank 0 of a job would save it.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "base/checksum.h"
#include "format/bundle.h"
#include "reading/checkpoint.h"
#include "retention/retention.h"
#include "snapshot/writer.h"
#include "store/lineage.h"
#include "store/posix/commit.h"
#include "store/posix/posix_store.h"
#include "support/support.h"

namespace shardkeep {

// Relative paths and contents.
using FileTree = std::map<std::string, std::string>;

// As a script would, with nothing synced.
inline void write_tree(Files& files, const Path& root, const FileTree& tree) {
  for (const auto& [path, content] : tree) {
    Path directory;
    for (const Path& part : (root / path).parent_path()) {
      if (!files.status(directory /= part)) files.create_directory(directory);
    }
    files.create(root / path)->write(0, content.data(), content.size());
  }
}

// An empty directory is there too, with a slash.
inline FileTree read_tree(Files& files, const Path& root, const std::string& within = "") {
  FileTree tree;
  const Names names = files.list(root / within);
  if (names.empty() && !within.empty()) tree[within];
  for (const std::string& name : names) {
    const std::string path = within + name;
    if (files.status(root / path).value_or(FileStatus()).is_directory) {
      tree.merge(read_tree(files, root, path + '/'));
    } else {
      tree[path] = read_whole_file(files, root / path, UINT32_MAX);
    }
  }
  return tree;
}

struct SavePlan {
  Path target;
  std::int64_t step = 0;
  FileTree hook_files;
  std::function<void(const Path& draft)> hook;
  bool adds = false;
  Metrics metrics;
  Lineage* lineage = nullptr;  // or else that of a job that starts afresh
  std::optional<FileSet> earlier;
  Retention retention;
  std::function<void(const FileSet&)> before_commit;
  std::function<void()> on_commit;
  bool is_bundle = false;
};

// The manifest, the README, two data files, a frozen one and an own one.
inline constexpr std::size_t kSampleFiles = 6;

inline std::vector<FileRecord> write_in_bundle(Files& files, const FileSet& staging,
                                               std::vector<DataFile> data, Pool& pool) {
  std::vector<FileRecord> records = name_files(data, staging.id, 0);
  move_into_bundle(data, staging.directory, place_in_bundle(records));
  Writer writer(pool, std::move(data), {files, 0, staging});
  writer.copy([] {});
  writer.finish([] {});
  return writer.with_joint_checksums(std::move(records));
}

// Its weight counts up from the step, and its frozen tensor is always the same.
inline Manifest save_sample(Store& store, Files& local, const SavePlan& plan) {
  static Pool pool(16 * kBlockBytes);
  std::vector<std::int64_t> weight = counting(plan.step, 6);
  std::vector<std::int64_t> base = counting(0, 2);
  Manifest manifest{{.step = plan.step, .metrics = plan.metrics}};
  manifest.index.tensors = {make_tensor_info("model/w", "I64", {6}, SK_ERROR_CALL),
                            make_tensor_info("model/base", "I64", {2}, SK_ERROR_CALL)};
  const DType dtype = manifest.index.tensors[0].dtype;
  const View whole = view_of(weight, Box::whole({6}));
  std::vector<DataFile> data =
      lay_out_shared({{"model/w", dtype, whole.part({{0}, {2}})},
                      {"model/w", dtype, whole.part({{2}, {4}})},
                      {"model/base", dtype, view_of(base, Box::whole({2})), true}});
  data.push_back(lay_out_own({{.name = "position", .values = {{"position", "7"}}}}, 0).at(0));

  Catalog catalog(store.files());
  Lineage fresh(store.files());
  {
    const std::unique_ptr<Transaction> transaction =
        plan.is_bundle ? store.begin_bundle(plan.target) : store.begin(plan.target);
    if (plan.hook || !plan.hook_files.empty()) {
      const Path draft = transaction->make_draft();
      write_tree(local, draft, plan.hook_files);
      if (plan.hook) plan.hook(draft);
    }
    if (plan.is_bundle) {
      manifest.files = write_in_bundle(local, transaction->files(), std::move(data), pool);
    } else {
      Writer writer(pool, std::move(data), {store.files(), 0, transaction->files(), plan.earlier});
      writer.copy([] {});
      manifest.files = writer.finish([] {});
    }
    if (plan.before_commit) plan.before_commit(transaction->files());
    (plan.lineage != nullptr ? *plan.lineage : fresh)
        .commit(*transaction, catalog, manifest, plan.adds);
    if (plan.on_commit) plan.on_commit();
    transaction->remove_replaced(manifest);
  }
  prune(store, catalog, plan.target, manifest.ancestry, plan.retention);
  return manifest;
}

inline Manifest save_sample(FileSystem& files, const SavePlan& plan) {
  PosixStore store(files);
  return save_sample(store, files, plan);
}

// Throws unless it is whole and has its step's numbers.
inline std::int64_t step_of_whole_sample(Checkpoint& checkpoint) {
  Names problems = checkpoint.verify();
  if (problems.empty()) {
    checkpoint.open(std::nullopt, false);
    std::vector<std::int64_t> weight(6);
    checkpoint.read(*checkpoint.find("model/w"), view_of(weight, Box::whole({6})));
    if (weight == counting(checkpoint.manifest().step, 6)) return checkpoint.manifest().step;
    problems.emplace_back("it has another step's weight");
  }
  throw Error(SK_ERROR_DAMAGED, "{}: {}", checkpoint.path().string(), list_names(problems));
}

inline std::int64_t step_of_whole_sample(Files& files, const Path& path) {
  const std::unique_ptr<Bundle> bundle =
      files.status(path / kManifestName) ? nullptr : Bundle::find(files, path);
  Checkpoint checkpoint(bundle ? *bundle : files, path);
  return step_of_whole_sample(checkpoint);
}

// A manifest's text with one replacement, and a checksum that matches.
inline std::string resealed(std::string text, const std::string& from, const std::string& to) {
  text = text.substr(text.find('\n') + 1);
  text.replace(text.find(from), from.size(), to);
  Checksum sum;
  sum.add(text);
  return R"({"checksum": ")" + sum.text() + "\",\n" + text;
}

}  // namespace shardkeep
