#include "bucket/bucket.h"

#include "io/file_copy.h"

namespace shardkeep {

void Bucket::copy(const Path& from, const Path& to) { copy_content(*open(from), *create(to)); }

void Bucket::move(const Path& from, const Path& to) {
  copy(from, to);
  remove_file(from);
}

std::optional<Bucket::Record> Bucket::get(const Path& path, std::uint64_t max_bytes) {
  for (std::optional<FileStatus> found = status(path); found;) {
    try {
      const auto input = open_known(path, *found);
      Record record{std::string(std::min(input->size(), max_bytes), '\0'), found->version};
      input->read(0, record.content.data(), record.content.size());
      return record;
    } catch (const Error&) {
      const std::optional<FileStatus> before = std::exchange(found, status(path));
      if (before == found) throw;
    }
  }
  return std::nullopt;
}

std::optional<Bucket::Record> Bucket::put_if(const Path& path, std::string content,
                                             const std::optional<Record>& expected) {
  const std::optional<Record> now = get(path, expected ? expected->content.size() + 1 : 0);
  if (now ? !expected || now->content != expected->content : expected.has_value()) {
    return std::nullopt;
  }
  write_whole_file(*this, path, content);
  return Record{std::move(content)};
}

}  // namespace shardkeep
