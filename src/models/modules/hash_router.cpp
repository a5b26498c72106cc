#include "models/modules/hash_router.h"

#include <algorithm>

#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"

namespace reloom {
namespace {

void build_hash_table(const Settings& s, ModelBuilder& model) {
  model.tensor("router.table", {s[kVocab], s[kExpertsPerToken]}, Use::kIndices);
}

void read_hash_fields(const Json& /*fields*/, Settings& stated) {
  if (!stated.has(kLayers)) return;
  set_hashed_layers(stated, first_layers(stated, stated[kFirstHashed]));
}

void write_hash_fields(const Settings& s, Launch& launch) {
  launch.fields["hash_moe_vocab_size"] = s[kVocab];
  if (s[kHashedLayers] == first_layers(s, s[kFirstHashed])) return;
  launch.refusals.push_back(fmt::format(
      "Megatron routes by a table in its first layers only, but 'mlp_layer_types' has one in "
      "layers {}",
      show_hashed_layers(s.value(kHashedLayers))));
}

}  // namespace

std::string show_hashed_layers(const SettingValue& value) { return layers_with(value, 1); }

void set_hashed_layers(Settings& settings, const PerLayer& hashed) {
  settings.set(kHashedLayers, hashed);
  settings.set(kFirstHashed, std::ranges::find(hashed, 0) - hashed.begin());
}

PerLayer first_layers(const Settings& settings, int64_t count) {
  PerLayer pattern = in_every_layer(settings, 0);
  std::fill_n(pattern.begin(), std::clamp<int64_t>(count, 0, settings[kLayers]), 1);
  return pattern;
}

const Module& modules::hash_router() {
  return made_once([] {
    return Module{
        .name = "hash router",
        .in_layer = is_hashed_layer,
        .extends = true,
        .build = build_hash_table,
        .settings = {{&kFirstHashed, "moe_num_hash_layers", "--moe-num-hash-layers",
                      SettingRow::kOffIfAbsent},
                     {&kHashedLayers},
                     {&kSiluLimit, "activation_func_clamp_value", "", SettingRow::kOffIfAbsent}},
        .read_fields = read_hash_fields,
        .write_fields = write_hash_fields,
        .megatron = {{"mlp.router.tid2eid", "router.table"}},
    };
  });
}

}  // namespace reloom
