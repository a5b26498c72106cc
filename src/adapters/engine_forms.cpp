#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/adapter_form.h"
#include "adapters/targets.h"
#include "models/place.h"

// What the LoRA loaders of vLLM 0.32 to 0.36 and SGLang 1.0 apply. Both pass over much of the rest
// in silence, so anything that is not listed is refused.
namespace reloom {
namespace {

using Loader = AdapterForm::Loader;

struct Served {
  std::string_view types;
  // Beyond attention: parameters' names within a layer, or their starts up to a dot.
  std::string_view parts;
  bool fuses_experts = false;  // As PEFT does. Otherwise each has its own factors.
};

// clang-format off
// vLLM takes factors for any router, but runs those that it hands to the experts without them.
constexpr auto kInVllm = std::to_array<Served>({
    {"llama qwen3", "mlp. embedding head"},
    {"mistral qwen2 qwen3_vl gemma3 gemma3_text", "mlp."},
    {"qwen3_moe granitemoe", "mlp. experts. embedding head"},
    {"mixtral", "experts. router embedding head"},
    {"minimax_m2 glm4_moe glm4_moe_lite", "mlp. shared. experts. router"},
    {"olmoe qwen2_moe deepseek_v3 kimi_k2 kimi_k25 hy_v3", "mlp. shared. experts."},
    {"qwen3_next", "delta. mlp. shared. experts."},
    {"qwen3_5_text qwen3_5_moe_text", "delta. mlp. shared. experts. embedding head"},
    {"qwen3_5 qwen3_5_moe", "delta. mlp. shared. experts. embedding head", true},
    {"qwen3_vl_moe", "mlp. experts.", true},
    {"gpt_oss", "experts. router", true},
    {"gemma4 gemma4_text", "mlp. shared. experts. router input.", true},
    {"nemotron_h", "mamba. mlp. shared. experts. latent. embedding head"},
});

constexpr auto kInSglang = std::to_array<Served>({
    {"llama mistral qwen2 qwen3 qwen3_vl", "mlp. embedding head"},
    {"gemma3 gemma3_text", "mlp."},
    {"qwen3_moe", "mlp. experts. embedding head"},
    {"gpt_oss qwen3_vl_moe qwen2_moe mixtral olmoe", "experts. embedding head"},
    {"glm4_moe glm4_moe_lite deepseek_v3 deepseek_v32 glm_moe_dsa kimi_k2 kimi_k25",
     "mlp. shared. experts. embedding head"},
    {"qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text",
     "delta.q delta.k delta.v delta.z delta.out mlp. shared. experts. embedding head"},
    {"nemotron_h", ""},
});

// The matrices that an engine holds as one.
constexpr auto kBundles = std::to_array<std::string_view>({
    "attention.q attention.k attention.v", "attention.q_down attention.kv_down", "mlp.gate mlp.up",
    "shared.gate shared.up", "experts.", "delta.q delta.k delta.v delta.z",
    "delta.beta delta.alpha"});
// clang-format on

bool is_among(std::string_view name, std::string_view words) {
  return std::ranges::any_of(words_of(words), [&](std::string_view word) {
    return word.ends_with('.') ? name.starts_with(word) : name == word;
  });
}

bool is_end(const Parameter& parameter) { return is_among(parameter.name, "embedding head"); }

class EngineRules {
 public:
  EngineRules(const LoneAdapter& adapter, Loader engine, const Served& served)
      : model_(&adapter.model()),
        is_tied_(adapter.base_is_tied),
        engine_(engine),
        served_(served) {}

  // Empty if the engine applies factors to it.
  [[nodiscard]] std::string refusal(const Parameter& parameter) const {
    const std::string_view name = parameter.local_name();
    if (!parameter.is_text()) return "it leaves towers unadapted";
    if (!parameter.is_matrix()) return "it has no lora_bias";
    // vLLM takes factors for the shared expert's gate too, and runs it without them.
    const bool is_listed = name.starts_with("attention.") ||
                           (is_among(name, served_.parts) && name != "shared.weigher");
    if (!is_listed || parameter.shape.size() > (parameter.per_expert ? 3U : 2U)) {
      return fmt::format("it applies no factors to that in a {}", model_->model_type());
    }
    if (engine_ == Loader::kVllm && is_tied_ && is_end(parameter)) {
      return "it holds a tied embedding and head as one module";
    }
    const auto has = [&](std::string_view other) { return model_->find(parameter.layer, other); };
    if (engine_ == Loader::kVllm && name == "attention.kv_up") {
      return "some releases absorb that into attention without its factors";
    }
    if (name == "attention.k" && !has("attention.v")) {
      return "the keys are the values too in that layer, and some releases adapt only the keys";
    }
    if (engine_ == Loader::kSglang && is_among(name, "attention.q attention.kv_down") &&
        has("attention.kv_down") && !has("attention.q_down")) {
      return "it adapts that only where the queries are latent too";
    }
    return "";
  }

  [[nodiscard]] std::string advice(const Parameter& parameter) const {
    const std::string_view name = parameter.local_name();
    if (engine_ == Loader::kSglang) {
      return name.starts_with("shared.") ? "start SGLang with --disable-shared-experts-fusion" : "";
    }
    return is_end(parameter) ? "warning: start vLLM with --enable-lora-embedding-modules where it "
                               "has that flag, or it leaves the embedding and the head unadapted"
                             : "";
  }

  void add_slots(Slot slot, std::vector<Slot>& slots) const {
    const Model& model = *model_;
    const Parameter& first = model[slot.place.pieces.front().parameter];
    for (const std::string_view bundle : kBundles) {
      if (is_among(first.local_name(), bundle)) {
        slot.bundle = fmt::format("{} {}", first.layer, bundle);
      }
    }
    const std::string module = module_of(slot.place.name);
    const auto add_part = [&](size_t part, const std::string& name, const TensorForm& form) {
      slots.push_back({.place = join_rows(model, name, concatenated(model, {part}), form),
                       .kind = Slot::Kind::kModule,
                       .bundle = slot.bundle});
    };
    const auto leaf_of = [&](size_t part) {
      const std::string_view name = model[part].local_name();
      return name.substr(name.find('.') + 1);
    };
    if (engine_ == Loader::kSglang && module.ends_with(".in_proj_qkv")) {
      for (const Piece& piece : slot.place.pieces) {
        add_part(piece.parameter,
                 fmt::format("{}.in_proj_{}.weight", module_of(module), leaf_of(piece.parameter)),
                 {});
      }
    } else if (first.per_expert && slot.place.shape.size() == 3 && !served_.fuses_experts) {
      for (const Piece& piece : slot.place.pieces) {
        for (int64_t expert = 0; expert < first.size[kExpert]; ++expert) {
          add_part(piece.parameter,
                   fmt::format("{}.{}.{}_proj.weight", module, expert, leaf_of(piece.parameter)),
                   {.expert = expert});
        }
      }
    } else {
      slots.push_back(std::move(slot));
    }
  }

 private:
  const Model* model_;
  bool is_tied_;
  Loader engine_;
  Served served_;
};

// SGLang renames these tensors as it loads them, but not target_modules.
void list_as_sglang_holds(Slot& slot, const Parameter& parameter) {
  const std::string parent = module_of(module_of(slot.place.name));
  const std::string_view name = parameter.local_name();
  if (is_among(name, "delta.q delta.k delta.v delta.z")) slot.listed_as = parent + ".in_proj_qkvz";
  if (parameter.per_expert) {
    slot.listed_as = fmt::format("{}.{}_proj", parent, name.substr(name.find('.') + 1));
  }
}

// The engines go by the names of the release, but for experts that it has fused.
std::vector<Slot> engines_slots(const LoneAdapter& adapter) {
  const auto is_fused = [&](const Slot& slot) {
    return adapter.model()[slot.place.pieces.front().parameter].is_expert_matrix() &&
           slot.place.shape.size() == 3;
  };
  std::vector<Slot> slots = family_slots(adapter, true);
  if (std::erase_if(slots, is_fused) == 0) return slots;
  for (Slot& slot : family_slots(adapter, false)) {
    if (is_fused(slot)) slots.push_back(std::move(slot));
  }
  return slots;
}

}  // namespace

AdapterForm engine_form(const LoneAdapter& adapter, Loader engine) {
  const Model& model = adapter.model();
  const bool is_vllm = engine == Loader::kVllm;
  AdapterForm form{engine, is_vllm ? "vLLM" : "SGLang"};
  const std::span<const Served> table = is_vllm ? std::span<const Served>(kInVllm) : kInSglang;
  const auto served = std::ranges::find_if(
      table, [&](const Served& row) { return is_among(model.model_type(), row.types); });
  if (model.is_carried() || served == table.end()) {
    fail(
        "Reloom does not know which factors {} applies to a {}{}. Merge the adapter with --lora, "
        "or write PEFT's form with --to peft",
        form.loader_name, model.is_carried() ? "carried " : "", model.model_type());
  }
  const EngineRules rules(adapter, engine, *served);
  for (Slot& slot : engines_slots(adapter)) {
    if (rules.refusal(model[slot.place.pieces.front().parameter]).empty()) {
      rules.add_slots(std::move(slot), form.slots);
    } else {
      form.other_names.push_back(slot.place.name);
    }
  }
  for (Slot& slot : form.slots) {
    if (!is_vllm) list_as_sglang_holds(slot, model[slot.place.pieces.front().parameter]);
  }
  form.refusal = [rules](const Parameter& parameter) { return rules.refusal(parameter); };
  form.advice = [rules](const Parameter& parameter) { return rules.advice(parameter); };
  return form;
}

}  // namespace reloom
