#include "adapters/targets.h"

#include <algorithm>
#include <cctype>

#include "base/json.h"
#include "base/text.h"

namespace reloom {
namespace {

// A list, or one value by itself.
template <typename T>
std::vector<T> read_list(const Json& config, std::string_view key) {
  std::vector<T> values;
  if (const Json* found = find_value(config, key)) {
    for (const Json& value : *found) values.push_back(json_as<T>(value, key));
  }
  return values;
}

std::set<std::string, std::less<>> read_names(const Json& config, std::string_view key) {
  const auto names = read_list<std::string>(config, key);
  return {names.begin(), names.end()};
}

bool ends_with_any(std::string_view name, const std::set<std::string, std::less<>>& ends) {
  while (!ends.contains(name)) {
    const size_t dot = name.find('.');
    if (dot == std::string_view::npos) return false;
    name.remove_prefix(dot + 1);
  }
  return true;
}

bool is_all_linear(const Json& value) {
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  return value.is_string() &&
         std::ranges::equal(value.get<std::string>(), std::string_view("all-linear"), {}, lower);
}

}  // namespace

bool Targets::Choice::has(const std::string& name) const {
  return pattern ? pattern(name) : ends_with_any(name, names);
}

Targets::Choice Targets::read_choice(const Json& config, std::string_view key) {
  const Json* value = find_value(config, key);
  if (value == nullptr || !value->is_string()) return {read_names(config, key), {}};
  return {{}, match_whole(value->get<std::string>())};
}

Targets::Targets(const Json& config)
    : excluded_(read_choice(config, "exclude_modules")),
      parameters_(read_names(config, "target_parameters")),
      saved_(read_names(config, "modules_to_save")) {
  if (const Json* modules = find_value(config, "target_modules")) {
    mode_ = is_all_linear(*modules) ? Mode::kAllLinear : Mode::kStated;
  }
  if (mode_ == Mode::kStated) modules_ = read_choice(config, "target_modules");
  const auto layers = read_list<std::int64_t>(config, "layers_to_transform");
  layers_ = {layers.begin(), layers.end()};
  for (const std::string& pattern : read_list<std::string>(config, "layers_pattern")) {
    if (!pattern.empty()) layer_lists_.push_back(match_end(pattern));
  }
}

bool Targets::has_module(const Module& module) const {
  const std::string& name = module.name;
  if (mode_ == Mode::kAllLinear && !module.is_linear) return false;
  if (mode_ == Mode::kDefault && !(module.is_default && is_in_chosen_layer(name))) return false;
  if (mode_ == Mode::kStated) {
    if (!modules_.has(name)) return false;
    // A pattern or a full name is not subject to layers_to_transform.
    if (!is_pattern() && !modules_.names.contains(name) && !is_in_chosen_layer(name)) return false;
  }
  return !saves_module(name) && !excluded_.has(name);
}

bool Targets::has_parameter(std::string_view name) const {
  return ends_with_any(name, parameters_);
}

std::set<std::string> Targets::parameter_leaves() const {
  std::set<std::string> leaves;
  for (const std::string& name : parameters_) leaves.insert(name.substr(name.rfind('.') + 1));
  return leaves;
}

bool Targets::saves_module(std::string_view name) const {
  while (!ends_with_any(name, saved_)) {
    const size_t dot = name.rfind('.');
    if (dot == std::string_view::npos) return false;
    name = name.substr(0, dot);
  }
  return true;
}

// The first number in the name decides, or the first that follows a layers_pattern.
bool Targets::is_in_chosen_layer(const std::string& name) const {
  if (layers_.empty()) return true;
  const auto number_after = [&](const NameTest& is_list) -> std::optional<std::int64_t> {
    for (size_t dot = name.find('.'); dot != std::string::npos;) {
      const size_t next = name.find('.', dot + 1);
      if (next == std::string::npos) break;
      const auto number = parse_count(std::string_view{name}.substr(dot + 1, next - dot - 1));
      if (number && (!is_list || is_list(name.substr(0, dot)))) return number;
      dot = next;
    }
    return std::nullopt;
  };
  std::optional<std::int64_t> layer = layer_lists_.empty() ? number_after({}) : std::nullopt;
  for (const NameTest& is_list : layer_lists_) {
    if (!layer) layer = number_after(is_list);
  }
  return layer && layers_.contains(*layer);
}

}  // namespace reloom
