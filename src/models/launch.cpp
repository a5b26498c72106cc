#include "models/launch.h"

#include "base/error.h"
#include "base/text.h"

namespace reloom {

Json reference_to(std::string_view name) { return {{"_target_", name}, {"_call_", false}}; }

std::string target_name(const Json& value, std::string_view what) {
  const Json* target = find_value(value, "_target_");
  return json_as<std::string>(target != nullptr ? *target : value, what);
}

bool is_on(const Json& object, std::string_view key) {
  return optional_value<bool>(object, key).value_or(false);
}

void copy_setting(const Json& object, std::string_view key, const AnySetting& setting,
                  Settings& settings) {
  if (const Json* value = find_value(object, key)) {
    settings.set_value(setting, setting.parse(*value, key));
  }
}

PerLayer read_pattern(const Json& value, std::string_view name, std::int64_t layers,
                      bool (*rule)(std::int64_t layer, std::int64_t period)) {
  PerLayer pattern;
  if (value.is_array()) {
    if (std::ssize(value) != layers) {
      fail("{} lists {} layers, but num_layers is {}", name, value.size(), layers);
    }
    for (const Json& item : value) {
      const bool on = item.is_boolean() ? item.get<bool>() : json_as<int64_t>(item, name) != 0;
      pattern.push_back(on ? 1 : 0);
    }
    return pattern;
  }
  const auto period = json_as<int64_t>(value, name);
  if (period < 1) fail("{} should be positive, not {}", name, period);
  for (int64_t layer = 0; layer < layers; ++layer) pattern.push_back(rule(layer, period) ? 1 : 0);
  return pattern;
}

bool all_but_each_last(std::int64_t layer, std::int64_t period) {
  return (layer + 1) % period != 0;
}

std::string describe_field(std::string_view name, const Json& value, std::string_view feature) {
  return fmt::format("{} is {} ({})", name, json_brief(value), feature);
}

void refuse_fields(const std::vector<std::string>& described) {
  fail("{}. Reloom cannot honour this: the converted model would compute something else",
       join(described, "; "));
}

void refuse_field(std::string_view name, const Json& value, std::string_view feature) {
  refuse_fields({describe_field(name, value, feature)});
}

}  // namespace reloom
