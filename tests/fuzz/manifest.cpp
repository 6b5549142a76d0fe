// Any text is refused as damaged or of a later format, or is a manifest that can be written again.
#include "format/manifest.h"

#include <cstdlib>

#include "base/checksum.h"
#include "base/error.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardkeep;
  // With a checksum that matches, or nearly every input would stop there.
  std::string_view rest(reinterpret_cast<const char*>(data), size);
  rest.remove_prefix(rest.find('\n') + 1);
  Checksum sum;
  sum.add(rest);
  Manifest manifest;
  try {
    manifest = decode_manifest(R"({"checksum": ")" + sum.text() + "\",\n" + std::string(rest));
    const TensorsByName tensors(manifest.index, SK_ERROR_DAMAGED);
  } catch (const Error& error) {
    if (error.code() != SK_ERROR_DAMAGED && error.code() != SK_ERROR_MISMATCH) throw;
    return 0;
  }

  Names paths = manifest.superseded;
  paths.push_back(pending_name(manifest.id));
  for (const FileRecord& file : manifest.files) paths.push_back(file.name);
  for (const Attachment& file : manifest.attached) paths.push_back(file.path);
  for (const std::string& path : paths) {
    if ((Path("/in") / path.c_str()).lexically_normal().string() != "/in/" + path) std::abort();
  }

  const std::string text = encode_manifest(manifest);
  if (encode_manifest(decode_manifest(text)) != text) std::abort();
  return 0;
}
