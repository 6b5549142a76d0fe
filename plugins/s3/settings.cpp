#include "settings.h"

#include <aws/sdkutils/aws_profile.h>

#include <cstdlib>
#include <initializer_list>

#include "crt.h"

namespace s3 {
namespace {

// With the client's backoff, they ride out a quarter of a minute of 503s.
constexpr int kAttempts = 9;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string first_of(std::initializer_list<std::string> values) {
  for (const std::string& value : values) {
    if (!value.empty()) return value;
  }
  return "";
}

std::string property(const aws_profile* section, const char* name, const char* within = nullptr) {
  const aws_profile_property* found =
      section != nullptr ? aws_profile_get_property(section, string_of(name).get()) : nullptr;
  if (found == nullptr) return "";
  const aws_string* value =
      within != nullptr ? aws_profile_property_get_sub_property(found, string_of(within).get())
                        : aws_profile_property_get_value(found);
  return value != nullptr ? aws_string_c_str(value) : "";
}

}  // namespace

Settings Settings::read() {
  const auto path = own(aws_get_config_file_path(allocator(), nullptr), aws_string_destroy);
  const auto name = own(aws_get_profile_name(allocator(), nullptr), aws_string_destroy);
  const std::shared_ptr<aws_profile_collection> file(
      aws_profile_collection_new_from_file(allocator(), path.get(), AWS_PST_CONFIG),
      aws_profile_collection_release);
  const aws_profile* profile =
      file ? aws_profile_collection_get_profile(file.get(), name.get()) : nullptr;
  const aws_profile* services =
      file ? aws_profile_collection_get_section(file.get(), AWS_PROFILE_SECTION_TYPE_SERVICES,
                                                string_of(property(profile, "services")).get())
           : nullptr;
  const int attempts = std::atoi(
      first_of({variable("AWS_MAX_ATTEMPTS"), property(profile, "max_attempts")}).c_str());
  return {first_of({variable("AWS_REGION"), variable("AWS_DEFAULT_REGION"),
                    property(profile, "region"), "us-east-1"}),
          first_of({variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"),
                    property(services, "s3", "endpoint_url"), property(profile, "endpoint_url")}),
          property(profile, "s3", "addressing_style"),
          first_of({variable("AWS_CA_BUNDLE"), property(profile, "ca_bundle")}),
          attempts > 0 ? attempts : kAttempts};
}

}  // namespace s3
