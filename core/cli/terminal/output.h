// What the commands print. Names come from files, so no control character in one reaches a
// terminal.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/text.h"
#include "format/manifest.h"

namespace shardkeep {

void print_one_line(std::string_view text);
template <typename... Args>
void print_line(fmt::format_string<Args...> format, Args&&... args) {
  print_one_line(fmt::format(format, std::forward<Args>(args)...));
}

// Leaves the line feeds in the text as they are.
void print_lines(std::string_view text);
void print_table(std::vector<Names> rows);
void print_json(const Json& report);

// These two write to standard error.
void print_complaint(std::string_view text);
void print_warnings(const Names& warnings);

// "accuracy=0.9, loss=0.25".
std::string show_metrics(const Metrics& metrics);

}  // namespace shardkeep
