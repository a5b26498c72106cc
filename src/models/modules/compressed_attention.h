#pragma once

#include <array>

#include "models/modules/indexer.h"

// One vector for each token is the key and the value of every head. A token sees those in a window
// and, in most layers, an entry for each whole group of tokens before it. It takes latent
// attention's settings, with a value as long as a head.
namespace reloom {

enum Compression : std::uint8_t {
  kWindowOnly,
  kSparseGroups,  // Each overlaps the one before it, and an indexer chooses among them.
  kLongGroups,
};
inline constexpr Pattern kCompression("compression of each layer");
inline constexpr Size kSparseRate("compress_rate_csa", 4);  // Tokens in a group.
inline constexpr Size kLongRate("compress_rate_hca", 128);
inline constexpr Size kLocalWindow("sliding_window beside compressed keys");
// Layers that compress use this in place of rope_theta, and only they scale RoPE.
inline constexpr Positive kCompressedTheta("compress_rope_theta");
// Each group of heads is narrowed on its own, before one matrix joins them.
inline constexpr Size kOutputGroups("o_groups");
inline constexpr Size kOutputRank("o_lora_rank");

// Tokens in a group, by Compression, in the releases and in Megatron.
constexpr std::array<std::int64_t, 3> kUsualRates = {0, 4, 128};
bool has_usual_rates(const Settings& settings);
// 0 for a layer that does not compress, such as one of multi-token prediction.
std::int64_t compression_rate(const Settings& settings, int layer);
// Sets the sizes that follow from a head's, and from how many of its values are rotated.
void set_compressed_head(Settings& settings, std::int64_t head, std::int64_t rotated);

namespace modules {
const Module& compressed_attention();
}  // namespace modules

}  // namespace reloom
