#include "io/file_system.h"

#include <algorithm>
#include <cctype>
#include <cerrno>

#include "base/error.h"
#include "io/url.h"

namespace shardkeep {
namespace {

// weakly_canonical fails if a folder goes between its two looks, as a run's does when rank 0 gives
// up its claim on an empty one.
Path resolve(const Path& path) {
  try {
    return std::filesystem::weakly_canonical(path);
  } catch (const std::filesystem::filesystem_error& error) {
    // By number, since in the wheel a comparison with std::errc does not hold.
    if (error.code().value() != ENOENT || !path.has_relative_path()) throw;
    return (resolve(path.parent_path()) / path.filename()).lexically_normal();
  }
}

}  // namespace

Error taken_away(const Path& path) {
  return {kTakenAway, "{} was removed or changed while it was read", path.string()};
}

void InputFile::scan(std::uint64_t offset, std::uint64_t bytes, const Visit& visit) {
  constexpr std::uint64_t kRunBytes = 256 << 10;  // stays in a core's own cache
  std::vector<std::byte> run;
  for (std::uint64_t done = 0; done < bytes; done += run.size()) {
    run.resize(std::min(kRunBytes, bytes - done));
    read(offset + done, run.data(), run.size());
    visit(run);
  }
}

void check_local_path(const Path& path) {
  if (path.empty())
    throw Error(SK_ERROR_CALL, "the path is empty; give that of a file or a directory");
  if (!is_url(path)) return;
  throw Error(SK_ERROR_CALL,
              "{} is a URL, where only a local path will do. For a folder that has this very name, "
              "give its absolute path",
              Url(path).path().string());
}

Path absolute_path(const Path& path) {
  if (is_url(path)) return Url(path).path();
  check_local_path(path);
  try {
    const Path full = resolve(std::filesystem::absolute(path));
    return full.has_filename() ? full : full.parent_path();
  } catch (const std::filesystem::filesystem_error& error) {
    throw Error(SK_ERROR_IO, "cannot reach {}: {}", path.string(), error.code().message());
  }
}

bool is_within(const Path& inner, const Path& outer) {
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

std::string read_whole_file(Files& files, const Path& path, std::uint64_t max_bytes) {
  const auto input = files.open(path);
  if (input->size() > max_bytes) {
    throw Error(SK_ERROR_DAMAGED,
                "{} has {} bytes; the limit is {}. Check that it is the file that you mean",
                path.string(), input->size(), max_bytes);
  }
  std::string content(input->size(), '\0');
  input->read(0, content.data(), content.size());
  return content;
}

void write_whole_file(Files& files, const Path& path, std::string_view content) {
  const auto output = files.create(path);
  output->write(0, content.data(), content.size());
  output->finish();
}

void create_directories(FileSystem& files, const Path& path) {
  if (const auto status = files.status(path)) {
    if (!status->is_directory)
      throw Error(SK_ERROR_IO, "{} is not a directory; move that file, or use another path",
                  path.string());
    return;
  }
  create_directories(files, path.parent_path());
  files.create_directory(path);
  files.sync_directory(path.parent_path());
}

void remove_if_empty(FileSystem& files, const Path& directory) {
  if (files.list(directory).empty()) files.remove(directory);
}

}  // namespace shardkeep
