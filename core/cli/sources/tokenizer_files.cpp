#include "cli/sources/tokenizer_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "format/file_check.h"

namespace shardkeep {
namespace {

// transformers' tokenizers each name their own files, so these go by the usual endings and words.
constexpr std::array kTokenizerPatterns{"*token*.json",
                                        "*processor*.json",
                                        "*vocab*",
                                        "*merges*",
                                        "*chat_template*",
                                        "normalizer.json",
                                        "dict.txt",
                                        "emoji.json",
                                        "byte_maps.json",
                                        "*.model",
                                        "*.model.v[0-9]*",
                                        "*.spm",
                                        "*.tiktoken",
                                        "*.tokenizer",
                                        "*.codes",
                                        "tekken.json",
                                        "*.py"};

bool is_tokenizer_file(const Attachment& file) {
  return file.is_regular() && std::ranges::any_of(kTokenizerPatterns, [&](const char* pattern) {
           return ::fnmatch(pattern, file.path.c_str(), 0) == 0;
         });
}

}  // namespace

std::map<std::string, std::string> read_tokenizer_files(const Source& source, Names& warnings) {
  const Checkpoint& checkpoint = *source.checkpoint();
  Files& files = checkpoint.files();
  std::map<std::string, std::string> contents;
  for (const Attachment& file : checkpoint.manifest().attached) {
    if (!is_tokenizer_file(file)) continue;
    const std::string path = checkpoint.place_of(file);
    const auto damage = find_damage(files, source.path(), {path, file.bytes, file.checksum});
    if (damage) warnings.push_back(*damage);
    if (!find_listed(files, source.path(), path)) continue;
    const std::unique_ptr<InputFile> input = open_listed(files, source.path(), path);
    std::string& content = contents[file.path];
    content.resize(input->size());
    input->read(0, content.data(), content.size());
  }
  return contents;
}

}  // namespace shardkeep
