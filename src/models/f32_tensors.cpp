#include "models/f32_tensors.h"

#include <algorithm>
#include <array>
#include <string>

#include "base/json.h"
#include "models/carried.h"

namespace reloom {
namespace {

// Both lists are words between spaces. A mark is part of a tensor's name, as saved or in memory.
struct KeptTensors {
  std::string_view model_types;  // Empty: all.
  std::string_view marks;
  bool only_for_f16 = false;
};

// From each class's _keep_in_fp32_modules_strict and _keep_in_fp32_modules, and the tensors that it
// makes in f32 whatever the dtype.
constexpr auto kRows = std::to_array<KeptTensors>({
    {"", "correction_bias expert_bias router_bias balancing_biases inv_freq"},
    {"axk1 axk2 bailing_hybrid beam deepseek_v2 deepseek_v3 deepseek_v32 dots1 dots3_note_text "
     "dots3_note ernie4_5_moe ernie4_5_vl_moe exaone_moe flint glm4_moe glm4_moe_lite glm4v_moe "
     "glm5_next glm_moe_dsa hunyuan_v1_moe hy_v3 hy_v4 hy_v4_vl kimi_k2 kimi_k25 kimi_linear "
     "mimo_v2_flash minicpm5_moe mistral_large4 muse_spark nemotron_h nemotron_h_omni param2moe "
     "sarvam_mla sarvam_moe solar_open unlimited_ocr deepseek_ocr2",
     ".gate.weight .gate.wg.weight .gate_weight"},
    {"bailing_hybrid glm5_next", ".A_log .dt_bias conv1d.weight"},
    {"glm5_next", "hc_attn_base hc_attn_scale hc_ffn_base hc_ffn_scale _hc.base _hc.scale"},
    {"kimi_linear", ".dt_bias"},
    {"olmo_hybrid zamba", ".A_log"},
    {"deepseek_v4", "hc_ _hc. norm.weight sink .ape position_bias .gate.bias"},
    {"hy_v4 hy_v4_vl", "hc_ _hc. sink lm_head. indexer.k_norm. indexer.weights_proj."},
    {"flint", ".sinks .softmax_offset"},
    {"ergo", "norm. residual embed_tokens. tok_embeddings. .gate_kernel .gate.linear."},
    {"inkling_text inkling_mm_model", "sconv. .gate.bias .global_scale"},
    {"inkling2 inkling2_text inkling2_loop inkling2_loop_text",
     "sconv. convolution. .gate.bias .gate.weight query queries controllers. gate_proj.weight"},
    {"mistral_large4", "lerope. rotary_emb.alpha"},
    {"nemo_speechlm", "perception. audio_tower. multi_modal_projector. .gate.weight"},
    {"qwen2_5_omni", "token2wav."},
    {"xlnet", ".rel_attn. mask_emb"},
    {"muse_spark", "residual_gate."},
    {"voxtral", "embed_positions."},
    {"apertus1p5", "audio_tokenizer. vision_tokenizer."},
    {"kyutai_speech_to_text", "codec_model."},
    // Older saves of GPT-2 and its kin hold a bound of -1e9, which f16 cannot.
    {"", ".masked_bias", true},
    {"t5 mt5 umt5 udop pop2piano", ".wo.", true},
    {"axk2 deepseek_v32 glm_moe_dsa mistral_large4", "indexer.weights_proj.", true},
    {"deepseek_v4", ".compressor. .weights_proj.", true},
    {"afmoe gpt_oss", "norm.weight", true},
    {"inkling2_loop inkling2_loop_text", "message_gate. controllers.", true},
    {"longcat_flash", "classifier.weight", true},
    {"rwkv", ".time_decay .time_first", true},
    {"blip-2 instructblip instructblipvideo", "query_tokens", true},
    {"blip-2", "qformer.", true},
});

void add_words(std::string_view text, std::vector<std::string_view>& words) {
  while (!text.empty()) {
    words.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(words.back().size() + 1, text.size()));
  }
}

}  // namespace

F32Tensors::F32Tensors(const Json& config, DType dtype) {
  const std::array own = {config.value("model_type", Json()),
                          text_config(config).value("model_type", Json())};
  for (const KeptTensors& row : kRows) {
    std::vector<std::string_view> types;
    add_words(row.model_types, types);
    const bool applies = types.empty() || std::ranges::any_of(types, [&](std::string_view type) {
                           return std::ranges::count(own, Json(type)) > 0;
                         });
    if (applies && (!row.only_for_f16 || dtype == DType::kF16)) add_words(row.marks, marks_);
  }
}

bool F32Tensors::include(std::string_view name) const {
  return std::ranges::any_of(
      marks_, [&](std::string_view mark) { return name.find(mark) != std::string_view::npos; });
}

}  // namespace reloom
