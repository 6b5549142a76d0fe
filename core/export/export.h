// Whole tensors in Hugging Face's layout: one safetensors file, or numbered ones and their index.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "bucket/bucket.h"
#include "export/export_plan.h"
#include "export/export_target.h"

namespace shardkeep {

inline constexpr std::uint64_t kMaxExportFileBytes = 5'000'000'000;

// Takes pieces in any order and writes each straight to its places, so a tensor is whole in
// memory only while a conversion needs it. Nothing shows in the directory before `publish`.
class Export {
 public:
  // A tensor that is larger than `max_file_bytes` gets a file to itself. With a `bucket`, the
  // directory is in that.
  Export(FileSystem& files, const Path& directory, const ExportPlan& plan,
         std::uint64_t max_file_bytes = kMaxExportFileBytes, Bucket* bucket = nullptr);

  // The piece has the dtype that the plan gives. One of a tensor that is not in the plan is
  // ignored.
  void put(const std::string& source, const View& piece);

  // Replaces the weights of an earlier export. Returns the files' paths within the directory.
  Names publish();

 private:
  struct Place {
    OutputFile* file;
    StoredPiece whole;
  };

  struct Converted {
    Place place;
    Conversion conversion;
    std::size_t awaited = 0;  // sources that are not yet whole
  };

  // A source of conversions.
  struct Held {
    Shape shape;
    std::int64_t missing = 0;  // elements
    std::vector<Converted*> users;
    std::size_t unfinished = 0;  // of those
    std::unique_ptr<std::byte[]> elements;
  };

  void plan_conversion(const Place& place, const Conversion& conversion);
  void hold(Held& held, const View& piece);
  void write_converted(const Converted& converted);
  void stage(const ExportFolder& folder, PendingFolder& staged, std::uint64_t max_file_bytes);
  static void write(const std::vector<Place>& places, const View& piece);
  static void write_packed(const Place& place, const View& piece);

  const Path directory_;
  std::vector<std::unique_ptr<PendingFolder>> folders_;
  std::vector<std::unique_ptr<OutputFile>> outputs_;
  std::map<std::string, std::vector<Place>> places_;  // by source
  std::deque<Converted> converted_;
  std::map<std::string, Held> held_;
};

}  // namespace shardkeep
