#include "io/file_copy.h"

#include "base/error.h"

namespace shardkeep {
namespace {

// Null if it exists.
std::unique_ptr<OutputFile> create_unless_there(Files& files, const Path& path) {
  try {
    return files.create(path);
  } catch (const Error&) {
    if (files.status(path)) return nullptr;
    throw;
  }
}

}  // namespace

void copy_content(InputFile& input, OutputFile& output) {
  std::uint64_t done = 0;
  input.scan(0, input.size(), [&](std::span<const std::byte> run) {
    output.write(done, run.data(), run.size());
    done += run.size();
  });
  output.finish();
}

void copy_file(Files& from, const Path& source, FileSystem& to, const Path& target) {
  create_directories(to, target.parent_path());
  copy_content(*from.open(source), *to.create(target));
}

void add_tree(Files& from, const Path& source, Files& to, const Path& target) {
  for (const std::string& name : from.list(source)) {
    const std::optional<FileStatus> status = from.status(source / name);
    if (status && status->is_directory && !status->is_link) {
      to.create_directory(target / name);
      add_tree(from, source / name, to, target / name);
    } else if (const auto output = create_unless_there(to, target / name)) {
      copy_content(*from.open(source / name), *output);
    }
  }
}

}  // namespace shardkeep
