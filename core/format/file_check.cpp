#include "format/file_check.h"

#include "base/checksum.h"
#include "base/error.h"

namespace shardkeep {

namespace {

// Returns what is wrong, if anything.
std::optional<std::string> open_with_size(Files& files, const Path& checkpoint,
                                          const std::string& path, std::uint64_t bytes,
                                          std::unique_ptr<InputFile>& input) {
  try {
    input = open_listed(files, checkpoint, path);
  } catch (const Error& error) {
    if (error.code() != SK_ERROR_DAMAGED) throw;
    return error.what();
  }
  if (input->size() == bytes) return std::nullopt;
  return fmt::format("{} is too {}: it has {} bytes of {}", path,
                     input->size() < bytes ? "short" : "long", input->size(), bytes);
}

}  // namespace

bool is_real_directory(const std::optional<FileStatus>& status) {
  return status && status->is_directory && !status->is_link;
}

std::optional<FileStatus> find_listed(Files& files, const Path& checkpoint,
                                      const std::string& path) {
  for (auto end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
    if (!is_real_directory(files.status(checkpoint / path.substr(0, end)))) return std::nullopt;
  }
  return files.status(checkpoint / path);
}

std::unique_ptr<InputFile> open_if_regular(Files& files, const Path& path,
                                           const FileStatus& status) {
  if (status.is_directory) return nullptr;
  try {
    return files.open_known(path, status);
  } catch (const Error& error) {
    // Pipes, sockets and devices have no size, and only regular files can be opened.
    if (status.size > 0 || error.code() != SK_ERROR_IO) throw;
    return nullptr;
  }
}

std::unique_ptr<InputFile> open_listed(Files& files, const Path& checkpoint,
                                       const std::string& path) {
  const std::optional<FileStatus> status = find_listed(files, checkpoint, path);
  if (!status) throw Error(SK_ERROR_DAMAGED, "{} is missing", path);
  auto input = open_if_regular(files, checkpoint / path, *status);
  if (!input) throw Error(SK_ERROR_DAMAGED, "{} is not a file", path);
  return input;
}

std::string checksum_of(InputFile& input, const OnChunk& on_chunk) {
  Checksum sum;
  input.scan(0, input.size(), [&](std::span<const std::byte> run) {
    if (on_chunk) on_chunk(run.size());
    sum.add(run.data(), run.size());
  });
  return sum.text();
}

std::optional<std::string> find_wrong_size(Files& files, const Path& checkpoint,
                                           const std::string& path, std::uint64_t bytes) {
  std::unique_ptr<InputFile> input;
  return open_with_size(files, checkpoint, path, bytes, input);
}

void check_written_size(Files& files, const Path& path, std::uint64_t bytes) {
  // Opening, unlike asking for the status, makes NFS look past its cache.
  if (files.open(path)->size() == bytes) return;
  throw Error(SK_ERROR_IO,
              "{} does not have the {} bytes that were written to it; check the file system, and "
              "save again",
              path.string(), bytes);
}

std::optional<std::string> find_damage(Files& files, const Path& checkpoint,
                                       const ExpectedFile& file, const OnChunk& on_chunk) {
  std::unique_ptr<InputFile> input;
  if (auto problem = open_with_size(files, checkpoint, file.path, file.bytes, input))
    return problem;
  if (checksum_of(*input, on_chunk) == file.checksum) return std::nullopt;
  return fmt::format("{} was altered: its checksum does not match", file.path);
}

}  // namespace shardkeep
