#include "cli/terminal/output.h"

#include <array>

namespace shardkeep {
namespace {

// The escapes are those of JSON and TOML.
std::string escape_controls(std::string_view text, bool keeps_lines) {
  std::string escaped;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(text[at]); };
    const bool is_c1 = byte(i) == 0xc2 && i + 1 < text.size() && (byte(i + 1) & 0xe0U) == 0x80;
    if (is_c1) ++i;
    if (is_c1 || byte(i) == 0x7f || (byte(i) < ' ' && !(keeps_lines && text[i] == '\n'))) {
      escaped += fmt::format("\\u{:04x}", byte(i));
    } else {
      escaped += text[i];
    }
  }
  return escaped;
}

}  // namespace

void print_one_line(std::string_view text) { fmt::print("{}\n", escape_controls(text, false)); }

void print_lines(std::string_view text) { fmt::print("{}\n", escape_controls(text, true)); }

void print_table(std::vector<Names> rows) {
  for (Names& row : rows) {
    while (row.size() > 1 && row.back().empty()) row.pop_back();
    for (std::string& cell : row) cell = escape_controls(cell, false);
  }
  fmt::print("{}\n", format_table(rows));
}

void print_json(const Json& report) {
  print_lines(report.dump(2, ' ', false, Json::error_handler_t::replace));
}

void print_complaint(std::string_view text) {
  fmt::print(stderr, "shardkeep: {}\n", escape_controls(text, false));
}

void print_warnings(const Names& warnings) {
  for (const std::string& warning : warnings) print_complaint("warning: " + warning);
}

std::string show_metrics(const Metrics& metrics) {
  Names shown;
  for (const auto& [name, value] : metrics) shown.push_back(fmt::format("{}={:.6g}", name, value));
  return list_names(shown);
}

}  // namespace shardkeep
