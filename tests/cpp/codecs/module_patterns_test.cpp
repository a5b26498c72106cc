#include "codecs/dialects/module_patterns.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/expression.h"
#include "base/json.h"
#include "codecs/registry.h"

namespace reloom {
namespace {

using Modules = std::vector<std::string>;

bool is_matched(const Modules& patterns, const std::string& module) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return pattern.starts_with("re:")
               ? python_expression(pattern.substr(3), Matched::kStart)(module)
               : pattern == module;
  });
}

TEST(ModulePatterns, MatchTheWantedAlone) {
  Modules all = {"lm_head", "model.odd+name"};
  for (const char* root : {"model.layers.", "model.visual.encoder.layers.", "mtp.layers."}) {
    for (const char* layer : {"1", "11"}) {
      for (const char* rest :
           {"attn.q", "attn.q_b", "mlp.gate", "mlp.experts.1.w", "mlp.experts.11.w"}) {
        all.push_back(fmt::format("{}{}.{}", root, layer, rest));
      }
    }
  }
  for (unsigned seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    Modules wanted;
    Modules others;
    for (const std::string& name : all)
      (random() % 10 < seed % 10 ? wanted : others).push_back(name);
    const Modules patterns = module_patterns(wanted, others);
    for (const std::string& name : all) {
      ASSERT_EQ(is_matched(patterns, name), std::ranges::count(wanted, name) > 0)
          << name << ", seed " << seed;
    }
  }
}

TEST(ModulePatterns, FollowAModelUnderOtherRootsAndFusedNames) {
  Modules experts;
  Modules plain = {"language_model.lm_head", "vision_tower.encoder.blocks.3.wqkv",
                   "language_model.model.layers.0.mlp.gate_proj"};
  for (int layer = 1; layer < 12; ++layer) {
    const std::string stem = fmt::format("language_model.model.layers.{}.", layer);
    plain.insert(plain.end(), {stem + "self_attn.q_a_proj", stem + "mlp.gate"});
    for (int expert = 0; expert < 12; ++expert) {
      experts.push_back(fmt::format("{}mlp.experts.{}.gate_proj", stem, expert));
    }
  }
  const Modules ignore = module_patterns(plain, experts);
  EXPECT_EQ(ignore.size(), 5);
  for (const char* name : {"lm_head", "model.vision_tower.layers.3.attn.q_proj",
                           "model.language_model.layers.0.mlp.gate_up_proj",
                           "model.layers.7.self_attn.fused_qkv_a_proj"}) {
    EXPECT_TRUE(is_matched(ignore, name)) << name;
  }
  EXPECT_FALSE(is_matched(ignore, "model.layers.10.mlp.experts.0.gate_proj"));
}

TEST(ModulePatterns, GiveEachOfSeveralEncodingsItsOwnModules) {
  const auto encoder = [](std::string_view text) {
    return find_encoder(parse_scheme(text), Json::object(), false);
  };
  const CodecUsage usage{{{encoder("int8"), {"model.layers.0.mlp.shared_experts.up_proj"}},
                          {encoder("fp8-channel:compressed-tensors"), {"model.layers.0.attn.q"}},
                          {encoder("int4"), {"model.layers.0.mlp.experts.0.up_proj"}}},
                         {"lm_head"}};
  const Json settings = declare_codecs(usage);
  EXPECT_EQ(settings["format"], "mixed-precision");
  EXPECT_EQ(settings["config_groups"]["group_0"]["weights"]["num_bits"], 4);
  for (const CodecPtr& declared : declared_codecs({{"quantization_config", settings}})) {
    for (const auto& [codec, modules] : usage.groups) {
      EXPECT_EQ(declared->applies_to(modules[0] + ".weight"), declared->decodes_like(*codec));
    }
  }
}

}  // namespace
}  // namespace reloom
