#include "ops/save/left_over.h"

#include "io/file_copy.h"

namespace shardkeep {
namespace {

// For each name in the copy, the ranks that see it.
using Seers = std::map<std::string, std::vector<int>>;

const std::vector<int>& seers_of(const Seers& seers, const std::string& name) {
  if (!seers.contains(name)) throw Error(SK_ERROR_DAMAGED, "no host has its {} any more", name);
  return seers.at(name);
}

// One writer's files stay together, since they share a file of checksums in a bucket.
std::vector<FilesByWriter> deal(const Manifest& manifest, const Seers& seers, int ranks) {
  std::vector<FilesByWriter> shares(ranks);
  int writer = 0;
  for (const FileRecord& file : manifest.files) {
    while (writer + 1 < manifest.ranks && part_in(file.name, writer).empty()) ++writer;
    const std::vector<int>& able = seers_of(seers, file.name);
    shares[able[writer % able.size()]][writer].push_back(file);
  }
  return shares;
}

}  // namespace

FilesByWriter share_out_left_over(Rounds& rounds, const LocalTier& tier, const FileSet& copy,
                                  Manifest& manifest) {
  FileSystem& local = posix_file_system();
  Seers seers;
  const int holder = rounds.decide(local.list(copy.directory), [&](const std::vector<Names>& all) {
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      for (const std::string& name : all[rank]) seers[name].push_back(rank);
    }
    return seers_of(seers, kManifestName).front();
  });
  const std::unique_ptr<FileServer> server =
      rounds.rank() == holder ? rounds.serve_files(local, {}, tier.folder() / copy.id) : nullptr;
  return rounds.decide(Nothing(), [&](const auto&) {
    const std::unique_ptr<Files> remote = holder != 0 ? rounds.files_of(holder) : nullptr;
    manifest = read_manifest(remote ? *remote : local, copy.directory);
    if (const Path draft = tier.draft_of(copy); remote && remote->status(draft)) {
      // One that a job before has begun to fetch may be cut short.
      local.remove(draft.parent_path());
      add_tree(*remote, draft.parent_path(), local, tier.make_draft(copy).parent_path());
    }
    return deal(manifest, seers, rounds.ranks());
  })[rounds.rank()];
}

}  // namespace shardkeep
