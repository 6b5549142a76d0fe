// A checkpoint in one file: a safetensors file with a tensor of bytes for each file that its folder
// would have. docs/reference/format.md is its specification.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "format/data_files.h"

namespace shardkeep {

// Its name in the directory where a save writes it.
inline constexpr const char* kStagedBundleName = "bundle.safetensors";

// The records of one rank's data files, without their checksums.
std::vector<FileRecord> name_files(std::span<const DataFile> files, const std::string& id,
                                   int rank);

// Where each of these data files begins, in a bundle that has them all in this order.
std::vector<std::uint64_t> place_in_bundle(std::span<const FileRecord> files);

// Makes them shares of the joint file that is the bundle in that directory.
void move_into_bundle(std::span<DataFile> files, const Path& staging,
                      std::span<const std::uint64_t> places);

// Once the manifest's data files are in their places: adds the manifest and the header, and makes
// the content durable.
void finish_bundle(Files& files, const Path& path, const Manifest& manifest);

// Before that, for a bucket: adds the checksums of their chunks, to the bundle and the manifest.
void add_sums_to_bundle(Files& files, const Path& path, Manifest& manifest);

// By its first bytes, so it may be damaged.
bool is_bundle(Files& files, const Path& path, const FileStatus& status);

// Shows what it holds as files in a directory of its own path, for reading. They all come from the
// one file that it has opened, whatever takes that name later.
class Bundle final : public Files {
 public:
  // Null if there is none. Throws an Error with SK_ERROR_DAMAGED if it is cut short.
  static std::unique_ptr<Bundle> find(Files& files, const Path& path);
  // For one that `is_bundle`.
  Bundle(Files& files, Path path, FileStatus status);

  InputFile& whole() const { return *whole_; }

  std::optional<FileStatus> status(const Path& path) override;
  Names list(const Path& directory) override;
  std::unique_ptr<InputFile> open(const Path& path) override;
  std::unique_ptr<OutputFile> create(const Path&) override { refuse_change(); }
  void create_directory(const Path&) override { refuse_change(); }
  void remove(const Path&) override { refuse_change(); }
  void sync_file(const Path&) override { refuse_change(); }

 private:
  [[noreturn]] void refuse_change() const;

  const Path path_;
  const FileStatus status_;
  const std::shared_ptr<InputFile> whole_;
  std::map<Path, StoredPiece> members_;
};

}  // namespace shardkeep
