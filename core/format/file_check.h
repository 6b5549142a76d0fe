// Reading the files that a manifest lists. No path goes through a symbolic link. The file itself
// may be one, as all are in Hugging Face's cache.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "io/files.h"

namespace shardkeep {

// A directory, and no link to one.
bool is_real_directory(const std::optional<FileStatus>& status);

// Nothing if there is no such file, or the way to it is not all real directories.
std::optional<FileStatus> find_listed(Files& files, const Path& checkpoint,
                                      const std::string& path);

// Null for a directory, a pipe or the like.
std::unique_ptr<InputFile> open_if_regular(Files& files, const Path& path,
                                           const FileStatus& status);

// Throws an Error with SK_ERROR_DAMAGED if it is missing or no regular file.
std::unique_ptr<InputFile> open_listed(Files& files, const Path& checkpoint,
                                       const std::string& path);

// Gets the size of each chunk before it is hashed. It may throw to end the work.
using OnChunk = std::function<void(std::uint64_t bytes)>;

std::string checksum_of(InputFile& input, const OnChunk& on_chunk = {});

struct ExpectedFile {
  const std::string& path;
  std::uint64_t bytes;
  const std::string& checksum;
};

// What is wrong with its size or its kind, if anything.
std::optional<std::string> find_wrong_size(Files& files, const Path& checkpoint,
                                           const std::string& path, std::uint64_t bytes);

// For a file that a save has just written. Throws an Error with SK_ERROR_IO if it has another size.
void check_written_size(Files& files, const Path& path, std::uint64_t bytes);

// What is wrong with the file, if anything. One of another size is not read.
std::optional<std::string> find_damage(Files& files, const Path& checkpoint,
                                       const ExpectedFile& file, const OnChunk& on_chunk = {});

}  // namespace shardkeep
