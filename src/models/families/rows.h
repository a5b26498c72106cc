#pragma once

#include <optional>
#include <string_view>

#include "models/family.h"
#include "models/launch.h"
#include "models/modules/latent_attention.h"
#include "models/modules/moe.h"
#include "models/modules/mtp.h"
#include "models/modules/rope.h"

// Rows that families share.
namespace reloom {

// Config keys. They are read in order.

// Required, unless it is a switch. The first of `keys` is written; any further ones are other
// spellings, which must agree with it. With none, the key is the setting's name.
ConfigRow key(const AnySetting& setting, std::string_view keys = "");
// What every model of the family has, with no key.
ConfigRow fixed(const AnySetting& setting, SettingValue value);
// A key whose other values are foreign maths. `written` states it even where it was absent.
ConfigRow only(std::string_view name, std::string_view json, bool written = false);
// For Family::beyond: the first of the object's keys to which the config gives another value.
std::string first_departure(const Json& config, std::string_view usual);
ConfigRow all_of(const std::vector<ConfigRow>& rows);
// Rows of the object under that key, such as "vision_config", with its `defaults` as JSON.
ConfigRow within(std::string_view name, std::string_view defaults,
                 const std::vector<ConfigRow>& rows);

// The decoder's settings under their own names, with layers that are dense and see all keys.
ConfigRow decoder_keys();
// The heads of grouped attention. Absent, KV heads and their size follow from the others.
ConfigRow head_keys();
// `default_share`, if transformers honours this family's `partial_rotary_factor`.
ConfigRow rope_keys(std::optional<double> default_share = {});
// `rope_parameters` with an object for each type of layer, after the layers' types and sizes.
ConfigRow rope_by_layer_type(std::optional<double> default_share = {});
// The same, or as transformers 4 has it: with `rope_local_base_freq` for the sliding layers.
ConfigRow global_and_local_rope();
// Whether the config's RoPE is none that Reloom computes, so that its keys stay as they are.
bool has_foreign_rope(const Settings& settings);
ConfigRow silu();
// Those four, as in Llama.
ConfigRow llama_keys();

// `attention_bias`, on the output too.
ConfigRow attention_bias();
// `sliding_window`, in every layer unless it is null.
ConfigRow window_everywhere();
// `layer_types`, over any rule before it. It is written where it was, and wherever `needed`. Beside
// full attention, it may name the `other` type.
ConfigRow layer_types(Condition needed, LayerType other = kSlidingAttention);
// `mlp_layer_types`, over any rule before it.
ConfigRow mlp_layer_types();
// Experts in every layer, as wide as `intermediate_size`.
ConfigRow experts_everywhere(std::string_view count_keys);

// Hugging Face's names.

// Llama's, and those that later families added to them.
// A family's `own` rows come first, and so replace those.
Places usual_names(Places own = {});
// One tensor for each expert's matrix, as `mlp.experts.N.gate_proj`; transformers fuses them.
std::vector<ExpertRows> usual_experts();

// Megatron's rows for norms of q and k across all heads, and Megatron-Bridge's layer spec that
// shares them out among ranks.
Places wide_norm_places();
constexpr std::string_view kWideNormSpec =
    "megatron.bridge.models.minimax_m2.minimax_m2_provider.minimax_m2_layer_spec";

// The sizes that the tiny presets of grouped attention start from.
constexpr std::string_view kTiny = R"({
  "num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96,
  "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16})";

}  // namespace reloom
