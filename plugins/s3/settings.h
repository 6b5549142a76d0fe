// What AWS's own tools take from the environment and from ~/.aws/config, apart from credentials.
#pragma once

#include <string>

namespace s3 {

struct Settings {
  static Settings read();

  std::string region;
  std::string endpoint;  // empty for AWS
  std::string addressing_style;
  std::string ca_bundle;
  int attempts = 0;
};

}  // namespace s3
