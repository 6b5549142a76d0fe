#include "store/store.h"

#include <set>

namespace shardkeep {

void inherit(const Manifest& old, Manifest& manifest, bool adds) {
  if (old.step == manifest.step) manifest.metrics.insert(old.metrics.begin(), old.metrics.end());
  std::set<std::string> rewritten;
  for (const Attachment& file : manifest.attached) rewritten.insert(file.path);
  for (const Attachment& file : old.attached) {
    if (rewritten.contains(file.path)) continue;
    if (adds) {
      manifest.attached.push_back(file);
    } else {
      manifest.superseded.push_back(file.path);
    }
  }
}

}  // namespace shardkeep
