#include "plan/fusing.h"

#include <gmock/gmock.h>

#include <string>

#include "models/place.h"

namespace reloom {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

// Modules of one layer, with a space between two.
std::vector<std::string> groups_in(std::string_view modules) {
  const std::vector<std::string_view> words = words_of(modules);
  std::vector<std::string> names;
  names.reserve(words.size());
  for (const std::string_view word : words)
    names.push_back(fmt::format("layers.0.{}.weight", word));
  std::vector<std::string> found;
  for (const auto& group : fused_names(std::vector<std::string_view>(names.begin(), names.end()))) {
    std::string& text = found.emplace_back();
    for (const size_t index : group) text.append(text.empty() ? "" : " ").append(words[index]);
  }
  return found;
}

TEST(Fusing, JoinsWhatTheEnginesJoin) {
  EXPECT_THAT(groups_in("o_proj v_proj k_proj q_proj"), ElementsAre("q_proj k_proj v_proj"));
  EXPECT_THAT(groups_in("q_proj.linear k_proj.linear"), ElementsAre("q_proj.linear k_proj.linear"));
  EXPECT_THAT(groups_in("q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj"),
              ElementsAre("q_a_proj kv_a_proj_with_mqa"));
  EXPECT_THAT(groups_in("wq_a wq_b wkv wo_a compressor.wkv compressor.wgate"),
              UnorderedElementsAre("wq_a wkv", "compressor.wkv compressor.wgate"));
  EXPECT_THAT(groups_in("in_proj_qkv in_proj_z in_proj_a in_proj_b out_proj"),
              UnorderedElementsAre("in_proj_qkv in_proj_z", "in_proj_b in_proj_a"));
  EXPECT_THAT(groups_in("0.w1 0.w2 0.w3 1.w1 1.w3"),
              UnorderedElementsAre("0.w1 0.w3", "1.w1 1.w3"));
}

TEST(Fusing, LeavesTheRestApart) {
  EXPECT_THAT(groups_in("q_proj kv_a_proj_with_mqa"), IsEmpty());
  EXPECT_THAT(groups_in("0.gate_proj 1.up_proj"), IsEmpty());
  // A gate on attention is a product of its own, but a delta rule's is not.
  EXPECT_THAT(groups_in("q_proj k_proj v_proj g_proj"), ElementsAre("q_proj k_proj v_proj"));
  EXPECT_THAT(groups_in("q_proj k_proj v_proj b_proj g_proj"),
              ElementsAre("q_proj k_proj v_proj b_proj g_proj"));
}

}  // namespace
}  // namespace reloom
