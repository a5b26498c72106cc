#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "models/megatron_flavor.h"
#include "models/settings.h"

// What modules need to describe themselves to Megatron, and to read its description.
namespace reloom {

// What a model's modules tell Megatron's trainers.
struct Launch {
  MegatronFlavor flavor = MegatronFlavor::kMegatron;
  bool hybrid = false;  // Each module is a layer of its own there. Modules count the model's own.
  Json fields = Json::object();
  Json arguments = Json::object();  // For the flags alone, in place of fields. Null: no such flag.
  Json provider = Json::object();   // For Megatron-Bridge's provider alone.
  std::vector<std::string> refusals{};      // Why Megatron would compute something else.
  std::vector<std::string> beyond_flags{};  // What Megatron-LM has no flag for.
  bool needs_provider = false;              // slime builds it only with Reloom's model provider,
  bool beyond_provider = false;             // or not even then.
  std::vector<std::string> notes{};
};

// How run_config.yaml names a function or a class without calling it.
Json reference_to(std::string_view name);
// A function or class is saved as its name, or as an object that holds it.
std::string target_name(const Json& value, std::string_view what);

bool is_on(const Json& object, std::string_view key);

// Sets `setting` if `object` states `key`.
void copy_setting(const Json& object, std::string_view key, const AnySetting& setting,
                  Settings& settings);

// Megatron takes a pattern as a list, or as a period that `rule` applies to each layer's index.
PerLayer read_pattern(const Json& value, std::string_view name, std::int64_t layers,
                      bool (*rule)(std::int64_t layer, std::int64_t period));
// The rule for the layers that have a cheaper mixer than full attention.
bool all_but_each_last(std::int64_t layer, std::int64_t period);

// "name is value (feature)".
std::string describe_field(std::string_view name, const Json& value, std::string_view feature);
// For fields, so described, that turn on maths which the model's modules lack.
[[noreturn]] void refuse_fields(const std::vector<std::string>& described);
[[noreturn]] void refuse_field(std::string_view name, const Json& value, std::string_view feature);

}  // namespace reloom
