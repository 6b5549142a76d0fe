// Wording that several messages share, and names as users type them.
#pragma once

#include <fmt/ranges.h>

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/box.hpp"

namespace shardkeep {

using Names = std::vector<std::string>;

// "a, b, c and 12 more", or "none".
std::string list_names(const Names& names, std::size_t most = 8);

// "rank 2", or "ranks 0, 2".
std::string list_ranks(const std::vector<int>& ranks);

// "[3, 4]".
std::string show_shape(const Shape& shape);

// "1 tensor", or "2 tensors".
std::string show_count(std::size_t count, std::string_view noun);

// "1.5 GB".
std::string show_bytes(std::uint64_t bytes);

// Aligned columns, with no line feed at the end. A row may be shorter than the first; its last
// cell then runs on.
std::string format_table(const std::vector<Names>& rows);

std::string trimmed(std::string_view text);

// The parts that are not blank, trimmed.
Names split_at(std::string_view text, char separator);

// Nothing unless all of the text is one.
std::optional<double> parse_number(const std::string& text);

// In lower case, with '_' for '-': the form in which names that users type are compared.
std::string fold_name(std::string_view name);

// The candidate that takes the fewest edits to reach from `word`. There is at least one.
std::string nearest(std::string_view word, const Names& candidates);

// As hex digits.
std::string random_token(std::size_t digits);

}  // namespace shardkeep
