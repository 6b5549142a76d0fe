// Any file is refused as damaged, or has pieces that lie within it, one after the other.
#include "format/safetensors.h"

#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "state/coverage.h"

namespace shardkeep {
namespace {

class BytesAsFile final : public InputFile {
 public:
  explicit BytesAsFile(std::string bytes) : bytes_(std::move(bytes)) {}

  std::uint64_t size() const override { return bytes_.size(); }
  void read(std::uint64_t offset, void* data, std::size_t bytes) override {
    if (offset > size() || bytes > size() - offset) std::abort();
    std::memcpy(data, bytes_.data() + offset, bytes);
  }
  bool link(const Path& /*name*/) override { return false; }

 private:
  const std::string bytes_;
};

void check_file(std::string bytes) {
  BytesAsFile file(std::move(bytes));
  Header header;
  try {
    header = read_header(file);
  } catch (const Error& error) {
    if (error.code() != SK_ERROR_DAMAGED) throw;
    return;
  }
  std::uint64_t end = 0;
  std::vector<OwnedBox> boxes;
  for (const StoredPiece& piece : header.pieces) {
    if (piece.offset < end || piece.offset + piece.bytes() > file.size()) std::abort();
    end = piece.offset + piece.bytes();
    boxes.push_back({piece.box, piece.name});
  }
  for (const StoredPiece& piece : header.pieces) {
    find_coverage_fault(piece.box.sizes, piece.box.volume(), boxes);
  }
}

}  // namespace
}  // namespace shardkeep

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::string bytes(reinterpret_cast<const char*>(data), size);
  shardkeep::check_file(bytes);
  // Again with the length mended, so that a header may grow and shrink.
  const std::size_t last = bytes.rfind("]}}");
  if (last == std::string::npos || last < sizeof(std::uint64_t)) return 0;
  const std::size_t padded = std::min(bytes.size(), bytes.find_first_not_of(' ', last + 3));
  const std::uint64_t length = padded - sizeof length;
  std::memcpy(bytes.data(), &length, sizeof length);
  shardkeep::check_file(bytes);
  return 0;
}
