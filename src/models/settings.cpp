#include "models/settings.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace reloom {

SettingValue AnySetting::off_value() const {
  if (type == Type::kSwitch) return off != 0;
  if (type == Type::kSize || type == Type::kCount) return static_cast<std::int64_t>(off);
  if (type == Type::kText) return std::string(off_text);
  if (type == Type::kPerLayer) return PerLayer();
  return off;
}

SettingValue AnySetting::parse(const Json& value, std::string_view key) const {
  if (type == Type::kSwitch) return json_as<bool>(value, key);
  if (type == Type::kSize || type == Type::kCount) return json_as<std::int64_t>(value, key);
  if (type == Type::kText) return json_as<std::string>(value, key);
  return json_as<double>(value, key);
}

std::string AnySetting::text(const SettingValue& value) const {
  if (show != nullptr) return show(value);
  if (const auto* real = std::get_if<double>(&value)) return fmt::format("{}", *real);
  if (const auto* word = std::get_if<std::string>(&value)) return *word;
  return as_json(value).dump();
}

const SettingValue* Settings::stated(const AnySetting& setting) const {
  const auto found = values_.find(setting.name);
  return found == values_.end() ? nullptr : &found->second;
}

SettingValue Settings::value(const AnySetting& setting) const {
  const SettingValue* found = stated(setting);
  return found == nullptr ? setting.off_value() : *found;
}

void Settings::set_value(const AnySetting& setting, SettingValue value) {
  values_.insert_or_assign(setting.name, std::move(value));
}

std::int64_t Settings::at(const Pattern& pattern, int layer) const {
  const auto* layers = std::get_if<PerLayer>(stated(pattern));
  return layers == nullptr || layer >= std::ssize(*layers) ? 0 : (*layers)[layer];
}

bool Settings::any(const Pattern& pattern, std::int64_t wanted) const {
  const auto* layers = std::get_if<PerLayer>(stated(pattern));
  return layers != nullptr && std::ranges::find(*layers, wanted) != layers->end();
}

bool same_value(const SettingValue& first, const SettingValue& second) {
  const auto* a = std::get_if<double>(&first);
  const auto* b = std::get_if<double>(&second);
  if (a == nullptr || b == nullptr) return first == second;
  return std::abs(*a - *b) <= 1e-7 * std::abs(*a);
}

Json as_json(const SettingValue& value) {
  return std::visit([](const auto& held) { return Json(held); }, value);
}

std::string foreign_text(const Json& value) {
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());
  if (const Json* word = find_value(value, kFloatTag); word != nullptr && word->is_string()) {
    return word->get<std::string>();
  }
  std::string text;
  if (!value.is_structured()) {
    text = json_text(value);
    text.pop_back();
    return text;
  }
  for (const auto& item : value.items()) {
    if (!text.empty()) text += ',';
    if (value.is_object()) text += foreign_text(Json(item.key())) + ":";
    text += foreign_text(item.value());
  }
  return value.is_object() ? fmt::format("{{{}}}", text) : fmt::format("[{}]", text);
}

std::string layers_with(const SettingValue& pattern, std::int64_t wanted) {
  std::vector<std::string> numbers;
  for (int layer = 0; const std::int64_t held : std::get<PerLayer>(pattern)) {
    if (held == wanted) numbers.push_back(std::to_string(layer));
    ++layer;
  }
  return "[" + join(numbers, ", ") + "]";
}

}  // namespace reloom
