#include "io/url.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace shardkeep {

bool is_url(const Path& path) {
  const std::string& text = path.native();
  const auto fits = [](unsigned char c) { return std::isalnum(c) || c == '+' || c == '-'; };
  const std::size_t end = std::ranges::find_if_not(text, fits) - text.begin();
  return end >= 2 && text.compare(end, 2, ":/") == 0;
}

Url::Url(const Path& path) {
  auto name = path.begin();
  for (const unsigned char c : name->native()) {
    if (c != ':') scheme += static_cast<char>(std::tolower(c));
  }
  if (++name != path.end()) bucket = *name++;
  // It is not shown, since it may have a secret in it.
  if (bucket.find_first_of(":@") != std::string::npos) {
    throw Error(SK_ERROR_CALL,
                "a URL takes only a bucket's name after {}://. Give the endpoint and the "
                "credentials in the environment",
                scheme);
  }
  if (bucket.empty()) throw Error(SK_ERROR_CALL, "{} names no bucket; add one", path.string());
  for (; name != path.end(); ++name) {
    if (*name == "..") throw Error(SK_ERROR_CALL, "{} has a '..'; spell it without", path.string());
    if (!name->empty() && *name != ".") key += (key.empty() ? "" : "/") + name->native();
  }
}

bool have_same_origin(const Path& one, const Path& other) {
  if (!is_url(one) || !is_url(other)) return is_url(one) == is_url(other);
  return Url(one).origin() == Url(other).origin();
}

}  // namespace shardkeep
