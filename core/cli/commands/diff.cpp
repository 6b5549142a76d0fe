// `shardkeep diff`.
#include "cli/commands/commands.h"
#include "cli/sources/comparison.h"
#include "cli/terminal/output.h"

namespace shardkeep {
namespace {

constexpr std::size_t kLongestValueShown = 60;

Json encode_difference(const TensorDifference& tensor) {
  Json entry = {{"name", tensor.name},
                {"dtypes", Json::array({tensor.first->dtype.name, tensor.second->dtype.name})},
                {"shapes", Json::array({tensor.first->shape, tensor.second->shape})}};
  if (!tensor.distance) return entry;
  entry.update({{"numbers", tensor.distance->numbers()},
                {"differing", tensor.distance->differing()},
                {"not_finite", tensor.distance->not_finite()},
                {"largest", tensor.distance->largest()},
                {"relative", tensor.distance->relative()}});
  return entry;
}

Json encode_comparison(const Comparison& comparison) {
  Json tensors = Json::array();
  for (const TensorDifference& one : comparison.tensors) tensors.push_back(encode_difference(one));
  Json values = Json::array();
  for (const auto& [name, first, second] : comparison.values) {
    Json& entry = values.emplace_back(Json{{"name", name}});
    if (first) entry["first"] = *first;
    if (second) entry["second"] = *second;
  }
  return {{"same", comparison.is_same()},
          {"compared", comparison.compared},
          {"tensors", tensors},
          {"only_in_first", comparison.only_in_first},
          {"only_in_second", comparison.only_in_second},
          {"values", values},
          {"ranks", comparison.ranks}};
}

Names tabulate_difference(const TensorDifference& tensor) {
  const auto& [name, first, second, distance] = tensor;
  Names notes;
  if (first->dtype != second->dtype) {
    notes.push_back(fmt::format("{} -> {}", first->dtype.name, second->dtype.name));
  }
  if (first->shape != second->shape) {
    notes.push_back(show_shape(first->shape) + " -> " + show_shape(second->shape));
  }
  if (!distance) return {name, "-", "-", "-", list_names(notes)};
  if (distance->not_finite() > 0) {
    notes.push_back(fmt::format("{} with a NaN or an infinity", distance->not_finite()));
  }
  return {name, fmt::format("{} of {}", distance->differing(), distance->numbers()),
          fmt::format("{:.3g}", distance->largest()), fmt::format("{:.3g}", distance->relative()),
          notes.empty() ? "" : list_names(notes)};
}

std::string show_value(const std::optional<Json>& value) {
  if (!value) return "(none)";
  std::string text = value->dump(-1, ' ', true);
  return text.size() > kLongestValueShown ? text.substr(0, kLongestValueShown) + "..." : text;
}

void print_comparison(const Comparison& comparison, const Path& first, const Path& second) {
  std::vector<Names> tensors{{"TENSOR", "DIFFERING", "LARGEST", "RELATIVE", "NOTES"}};
  for (const TensorDifference& one : comparison.tensors)
    tensors.push_back(tabulate_difference(one));
  std::vector<Names> unpaired{{"TENSOR", "ONLY IN"}};
  for (const std::string& name : comparison.only_in_first) unpaired.push_back({name, "first"});
  for (const std::string& name : comparison.only_in_second) unpaired.push_back({name, "second"});
  std::vector<Names> values{{"VALUE", "FIRST", "SECOND"}};
  for (const ValueDifference& one : comparison.values) {
    values.push_back({one.name, show_value(one.first), show_value(one.second)});
  }
  for (const std::vector<Names>* table : {&tensors, &unpaired, &values}) {
    if (table->size() == 1) continue;
    print_table(*table);
    print_line("");
  }
  Names parts{
      fmt::format("{} of {}", tensors.size() - 1, show_count(comparison.compared, "tensor"))};
  if (unpaired.size() > 1) parts.push_back(fmt::format("{} in only one", unpaired.size() - 1));
  if (values.size() > 1) parts.push_back(show_count(values.size() - 1, "value"));
  if (!comparison.ranks.empty())
    parts.push_back("the per-rank state of " + list_ranks(comparison.ranks));
  if (comparison.is_same()) {
    print_line("{} and {} are the same: {}", first.string(), second.string(),
               show_count(comparison.compared, "tensor"));
  } else {
    print_line("{} and {} differ: {}", first.string(), second.string(), fmt::join(parts, "; "));
  }
}

}  // namespace

int diff_checkpoints(const Invocation& invocation) {
  Names warnings;
  Source first(chosen_path(invocation), warnings);
  Source second(given_path(invocation.second_path), warnings);
  const Comparison comparison(first, second, invocation.object, invocation.keys);
  first.check_unchanged();
  second.check_unchanged();
  warnings.insert(warnings.end(), comparison.warnings.begin(), comparison.warnings.end());
  if (invocation.json) {
    Json report = {{"first", first.path().string()}, {"second", second.path().string()}};
    report.update(encode_comparison(comparison));
    report["warnings"] = warnings;
    print_json(report);
  } else {
    print_warnings(warnings);
    print_comparison(comparison, first.path(), second.path());
  }
  return comparison.is_same() ? kExitGood : kExitBad;
}

}  // namespace shardkeep
