#include "io/shared_library.h"

#include <elf.h>

#include <algorithm>
#include <boost/dll/shared_library.hpp>
#include <cstring>
#include <mutex>

#include "base/text.h"
#include "system/installation.h"

namespace shardkeep {
namespace {

constexpr int kHighestMajorProbed = 99;

// The dynamic loader maps a half-copied library without complaint and dies of SIGBUS on it.
void check_whole_library(Files& files, const Path& file) {
  const auto input = files.open(file);
  Elf64_Ehdr header{};
  if (input->size() >= sizeof header) input->read(0, &header, sizeof header);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) {
    throw Error(SK_ERROR_PLUGIN, "it is not a shared library");
  }
  if (header.e_ident[EI_CLASS] == ELFCLASS64 &&
      header.e_shoff + std::uint64_t{header.e_shnum} * header.e_shentsize > input->size()) {
    throw Error(SK_ERROR_PLUGIN, "the file is cut short");
  }
}

template <typename T>
std::vector<T> read_array(InputFile& file, std::uint64_t offset, std::uint64_t bytes) {
  if (bytes > file.size()) throw Error(SK_ERROR_PLUGIN, "the file is cut short");
  std::vector<T> values(bytes / sizeof(T));
  file.read(offset, values.data(), values.size() * sizeof(T));
  return values;
}

}  // namespace

std::vector<Path> plugin_directories(std::vector<Path> given) {
  given.push_back(installed_tree() / SHARDKEEP_PLUGIN_DIR);
  std::vector<Path> distinct;
  for (const Path& directory : given) {
    if (std::ranges::count(distinct, directory) == 0) distinct.push_back(directory);
  }
  return distinct;
}

std::vector<Path> libraries_in(Files& files, const Path& directory) {
  std::vector<Path> libraries;
  for (const std::string& name : files.list(directory)) {
    // Hidden files are what editors and macOS leave beside the real ones.
    if (name.ends_with(".so") && !name.starts_with('.')) libraries.push_back(directory / name);
  }
  return libraries;
}

// Boost.DLL's library_info reads the static symbol table, which a stripped file lacks.
Names exported_symbols(Files& files, const Path& path) {
  check_whole_library(files, path);
  const auto file = files.open(path);
  const Elf64_Ehdr header = read_array<Elf64_Ehdr>(*file, 0, sizeof(Elf64_Ehdr)).front();
  const auto sections =
      read_array<Elf64_Shdr>(*file, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  for (const Elf64_Shdr& table : sections) {
    if (table.sh_type != SHT_DYNSYM) continue;
    const Elf64_Shdr& strings = sections.at(table.sh_link);
    const auto text = read_array<char>(*file, strings.sh_offset, strings.sh_size);
    Names names;
    for (const Elf64_Sym& symbol : read_array<Elf64_Sym>(*file, table.sh_offset, table.sh_size)) {
      // The absolute ones are the names of symbol versions.
      const bool is_defined = symbol.st_shndx != SHN_UNDEF && symbol.st_shndx != SHN_ABS;
      if (is_defined && ELF64_ST_BIND(symbol.st_info) != STB_LOCAL) {
        names.emplace_back(&text.at(symbol.st_name));
      }
    }
    return names;
  }
  throw Error(SK_ERROR_PLUGIN, "its section headers are stripped, so its exports cannot be listed");
}

bool has_entry(Files& files, const Path& file, const std::string& kind) {
  try {
    return std::ranges::any_of(exported_symbols(files, file),
                               [&](const std::string& one) { return one.starts_with(kind); });
  } catch (const std::exception&) {
    return false;  // loading it says what is wrong
  }
}

void* find_entry(Files& files, const Path& file, const std::string& kind) {
  check_whole_library(files, file);
  const auto entry_symbol = [&](int major) { return kind + std::to_string(major); };
  namespace dll = boost::dll;
  // Never freed, since its destructor would unload code that is still in use. Binding now turns a
  // missing symbol into an error here, not a crash in a save.
  static auto* const kept = new std::vector<dll::shared_library>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const dll::shared_library library(file, dll::load_mode::rtld_now | dll::load_mode::rtld_local);
  if (std::find(kept->begin(), kept->end(), library) == kept->end()) kept->push_back(library);

  if (library.has(entry_symbol(SK_ABI_MAJOR))) {
    return &library.get<char>(entry_symbol(SK_ABI_MAJOR));
  }
  for (int major = 0; major <= kHighestMajorProbed; ++major) {
    if (!library.has(entry_symbol(major))) continue;
    throw Error(SK_ERROR_PLUGIN,
                "it was built for ABI major {}, and this Shardkeep has ABI major {}; rebuild it "
                "against this version's SDK",
                major, SK_ABI_MAJOR);
  }
  throw Error(SK_ERROR_PLUGIN, "it does not export {}", entry_symbol(SK_ABI_MAJOR));
}

void check_abi_minor(std::uint32_t minor) {
  if (minor > SK_ABI_MINOR) {
    throw Error(SK_ERROR_PLUGIN,
                "it was built for ABI {0}.{1}, and this Shardkeep has ABI {0}.{2}; upgrade "
                "Shardkeep, or rebuild it against this version's SDK",
                SK_ABI_MAJOR, minor, SK_ABI_MINOR);
  }
}

}  // namespace shardkeep
