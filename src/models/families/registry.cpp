#include <algorithm>

#include "base/made_once.h"
#include "models/family.h"
#include "models/modules/score_head.h"

namespace reloom {
namespace family {

Family deepseek_v3();
Family deepseek_v32();
Family deepseek_v4();
Family gemma3();
Family gemma3_text();
Family gemma4();
Family gemma4_text();
Family glm4_moe();
Family glm4_moe_lite();
Family glm_moe_dsa();
Family gpt_oss();
Family granitemoe();
Family hy_v3();
Family kimi_k2();
Family kimi_k25();
Family llama();
Family minimax_m2();
Family mimo_v2_flash();
Family mistral();
Family mixtral();
Family nemotron_h();
Family olmoe();
Family qwen2();
Family qwen3();
Family qwen3_moe();
Family qwen2_moe();
Family qwen3_5();
Family qwen3_5_moe();
Family qwen3_5_moe_text();
Family qwen3_5_text();
Family qwen3_next();
Family qwen3_vl();
Family qwen3_vl_moe();

}  // namespace family

std::span<const Family> families() {
  return made_once([] {
    std::vector all{
        family::gpt_oss(),
        family::qwen3_moe(),
        family::llama(),
        family::qwen2(),
        family::qwen3(),
        family::mixtral(),
        family::deepseek_v3(),
        family::kimi_k2(),
        family::glm4_moe(),
        family::mistral(),
        family::olmoe(),
        family::minimax_m2(),
        family::hy_v3(),
        family::granitemoe(),
        family::nemotron_h(),
        family::glm4_moe_lite(),
        family::glm_moe_dsa(),
        family::deepseek_v32(),
        family::kimi_k25(),
        family::deepseek_v4(),
        family::qwen2_moe(),
        family::qwen3_5_text(),
        family::qwen3_5_moe_text(),
        family::qwen3_5(),
        family::qwen3_5_moe(),
        family::qwen3_next(),
        family::qwen3_vl(),
        family::qwen3_vl_moe(),
        family::gemma3_text(),
        family::gemma3(),
        family::gemma4_text(),
        family::gemma4(),
        family::mimo_v2_flash(),
    };
    const Places score = score_head_names();
    for (Family& each : all) each.hf.insert(each.hf.end(), score.begin(), score.end());
    return all;
  });
}

// A later family may compute what one of these does, as Mistral does Llama's.
std::span<const Family> guessable_families() { return families().first(9); }

const Family* find_family(std::string_view model_type) {
  const auto found = std::ranges::find(families(), model_type, &Family::model_type);
  return found == families().end() ? nullptr : &*found;
}

}  // namespace reloom
