#pragma once

#include "models/module.h"
#include "models/modules/decoder.h"

// Several streams pass between layers in place of one. Each half of a layer reads a weighted sum of
// them, and its output is spread over a mix of them. The streams themselves give those weights.
namespace reloom {

inline constexpr Switch kHyperConnected("hyper-connections");
inline constexpr Size kStreams("hc_mult");
// Rounds of scaling the mix's columns and rows towards sums of 1.
inline constexpr Size kSinkhornRounds("hc_sinkhorn_iters");
inline constexpr Real kStreamEps("hc_eps");  // Keeps weights and their sums from zero.

// What sums the streams before a final norm. The parameters' names start with `prefix`.
void build_last_mix(const Settings& settings, ModelBuilder& model, const std::string& prefix);

namespace modules {
// The settings, and the last mix.
const Module& hyper_connections();
// Each follows the half of a layer that it stands around.
const Module& attention_streams();
const Module& mlp_streams();
}  // namespace modules

}  // namespace reloom
