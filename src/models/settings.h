#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/json_fwd.h"

namespace reloom {

struct Family;

using PerLayer = std::vector<std::int64_t>;
using SettingValue = std::variant<bool, std::int64_t, double, std::string, PerLayer>;

struct AnySetting {
  enum class Type : std::uint8_t { kSwitch, kSize, kCount, kReal, kPositive, kText, kPerLayer };

  // config.json's key wherever it has one, since that is where a user can supply it.
  std::string_view name;
  Type type;
  // Its value in a model that does not state it.
  double off = 0;
  std::string_view off_text{};
  std::string (*show)(const SettingValue& value) = nullptr;

  [[nodiscard]] SettingValue off_value() const;
  // A value of another type is an error that names `key`. Not for kPerLayer.
  [[nodiscard]] SettingValue parse(const Json& value, std::string_view key) const;
  // For messages.
  [[nodiscard]] std::string text(const SettingValue& value) const;
};

template <typename T, AnySetting::Type kType>
struct Setting : AnySetting {
  using Held = T;

  constexpr explicit Setting(std::string_view key, double unstated = 0) noexcept
      : AnySetting{key, kType, unstated} {}
  constexpr Setting(std::string_view key, std::string_view unstated) noexcept
      : AnySetting{key, kType, 0, unstated} {}
  constexpr Setting(std::string_view key, std::string (*shown)(const SettingValue&)) noexcept
      : AnySetting{key, kType, 0, {}, shown} {}
};

using Switch = Setting<bool, AnySetting::Type::kSwitch>;
using Size = Setting<std::int64_t, AnySetting::Type::kSize>;    // From 1.
using Count = Setting<std::int64_t, AnySetting::Type::kCount>;  // From 0.
using Real = Setting<double, AnySetting::Type::kReal>;
using Positive = Setting<double, AnySetting::Type::kPositive>;
using Text = Setting<std::string, AnySetting::Type::kText>;
using Pattern = Setting<PerLayer, AnySetting::Type::kPerLayer>;

// What decides a model's parameters and logits, or as much of it as one source states.
class Settings {
 public:
  const Family* family = nullptr;  // Null for a carried model, and until a trainer's is known.
  // Keys of the config whose maths no module knows, each with its value as JSON. They stay in the
  // config and are compared; whatever would have to compute them refuses.
  std::map<std::string, std::string> foreign;

  template <typename S>
  typename S::Held operator[](const S& setting) const {
    return std::get<typename S::Held>(value(setting));
  }
  // Empty unless it is stated.
  template <typename S>
  [[nodiscard]] std::optional<typename S::Held> find(const S& setting) const {
    const auto* held = std::get_if<typename S::Held>(stated(setting));
    return held == nullptr ? std::nullopt : std::optional(*held);
  }
  template <typename S>
  void set(const S& setting, typename S::Held held) {
    set_value(setting, std::move(held));
  }

  [[nodiscard]] const SettingValue* stated(const AnySetting& setting) const;
  [[nodiscard]] bool has(const AnySetting& setting) const { return stated(setting) != nullptr; }
  [[nodiscard]] SettingValue value(const AnySetting& setting) const;
  void set_value(const AnySetting& setting, SettingValue value);
  void erase(const AnySetting& setting) { values_.erase(setting.name); }

  // 0 past the pattern's end.
  [[nodiscard]] std::int64_t at(const Pattern& pattern, int layer) const;
  [[nodiscard]] bool any(const Pattern& pattern, std::int64_t wanted) const;

 private:
  std::map<std::string_view, SettingValue> values_;
};

// Reals may differ by a rounding to fp32.
bool same_value(const SettingValue& first, const SettingValue& second);
Json as_json(const SettingValue& value);
// transformers 5 writes NaN and infinities as an object with this one key.
constexpr std::string_view kFloatTag = "__float__";
// A value as Settings::foreign holds it: one line of JSON, in which 2.0 is 2.
std::string foreign_text(const Json& value);
// "[0, 2]".
std::string layers_with(const SettingValue& pattern, std::int64_t wanted);

}  // namespace reloom
