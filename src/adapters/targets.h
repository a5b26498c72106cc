#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/patterns.h"
#include "base/json_fwd.h"

namespace reloom {

inline std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

// Which modules and parameters an adapter's config chooses, by the rules of PEFT 0.22.
class Targets {
 public:
  Targets() = default;
  explicit Targets(const Json& config);

  // What PEFT needs to know of a module besides its name.
  struct Module {
    std::string name;
    bool is_linear = false;   // One that "all-linear" takes.
    bool is_default = false;  // One that it takes if there are no target_modules.
  };

  [[nodiscard]] bool has_module(const Module& module) const;
  [[nodiscard]] bool has_parameter(std::string_view name) const;
  // The last parts of the names in target_parameters.
  [[nodiscard]] std::set<std::string> parameter_leaves() const;
  // Whether modules_to_save names it, or a module that holds it.
  [[nodiscard]] bool saves_module(std::string_view name) const;
  // Testing a name is slow then.
  [[nodiscard]] bool is_pattern() const { return modules_.pattern != nullptr; }

 private:
  using Names = std::set<std::string, std::less<>>;
  // A list of names' last parts, or one regular expression.
  struct Choice {
    Names names;
    NameTest pattern;

    [[nodiscard]] bool has(const std::string& name) const;
  };
  enum class Mode : std::uint8_t { kStated, kAllLinear, kDefault };

  static Choice read_choice(const Json& config, std::string_view key);
  [[nodiscard]] bool is_in_chosen_layer(const std::string& name) const;

  Mode mode_ = Mode::kDefault;
  Choice modules_;
  Choice excluded_;
  Names parameters_;
  Names saved_;
  std::set<std::int64_t> layers_;
  std::vector<NameTest> layer_lists_;  // The names of the module list that `layers_` index.
};

}  // namespace reloom
