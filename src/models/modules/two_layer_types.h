#pragma once

#include "models/launch.h"
#include "models/modules/attention.h"
#include "models/modules/rope.h"

// Models whose sliding layers have a RoPE, and perhaps sizes, of their own. Megatron has no fields
// for that, so each has a provider in Megatron-Bridge, and a module that reads and writes it.
namespace reloom {

inline constexpr Positive kQueryScalar("query_pre_attn_scalar");  // Scores are over its root.
// Caps that transformers does not apply, though a config can state them and engines obey.
inline constexpr Real kUnusedScoreCap("attn_logit_softcapping");
inline constexpr Real kUnusedLogitCap("text_config.final_logit_softcapping");
// The tokens of one image see each other.
inline constexpr Switch kImagesSeenWhole("use_bidirectional_attention");

inline constexpr std::string_view kOnlyBridgeBuilds =
    "only Megatron-Bridge's own provider builds it";

// Respells what those providers share as Megatron's own fields: a number for the window, a pair of
// RoPE bases, and the layers' types in the field `pattern`.
void respell_layer_types(Json& fields, const char* pattern);
// Moves a field out of the way of the modules that would take it for Megatron's own.
void rename_field(Json& fields, const char* from, const char* to);
// The other way, less the pattern.
void write_layer_types(const Settings& settings, Launch& launch);
// As `interleaved_attn_pattern`: so many sliding layers and so many full ones in turn, or a list.
Json interleaved_pattern(const Settings& settings);
// Refuses a model whose RoPE is not of that type, or is scaled in its sliding layers.
void require_rope_of_provider(const Settings& settings, bool may_be_linear, Launch& launch);
// "Megatron-Bridge's NAME would ignore `what`", if the model `has` it.
void refuse_ignored(bool has, std::string_view what, Launch& launch);

namespace modules {
const Module& sliding_rope();
const Module& gemma3_provider();
const Module& gemma4_provider();
const Module& mimo_provider();
}  // namespace modules

}  // namespace reloom
