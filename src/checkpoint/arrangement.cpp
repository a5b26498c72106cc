#include "checkpoint/arrangement.h"

#include <set>

#include "base/choice.h"
#include "base/json.h"
#include "layouts/hf.h"
#include "layouts/hooked.h"
#include "layouts/megatron/layout.h"
#include "layouts/mtp.h"
#include "layouts/openai.h"

namespace reloom {
namespace {

using Form = Arrangement::Form;

std::pair<Form, MegatronFlavor> parse_layout(const std::string& name) {
  return choose<std::pair<Form, MegatronFlavor>>(
      "layout", name,
      {{"hf", {Form::kHf, {}}},
       {"openai", {Form::kOpenAi, {}}},
       {"hooked", {Form::kHooked, {}}},
       {"automodel", {Form::kAutomodel, {}}},
       {"megatron", {Form::kMegatron, MegatronFlavor::kMegatron}},
       {"slime", {Form::kMegatron, MegatronFlavor::kSlime}},
       {"megatron-bridge", {Form::kMegatron, MegatronFlavor::kBridge}},
       // Both load the released form, and drop any other names without a word.
       {"sglang", {Form::kEngine, {}}},
       {"vllm", {Form::kEngine, {}}},
       {"transformers", {Form::kModule, {}}}});
}

std::optional<DType> parse_dtype(const std::string& name) {
  return choose<std::optional<DType>>(
      "dtype", name,
      {{"keep", std::nullopt}, {"bf16", DType::kBF16}, {"f16", DType::kF16}, {"f32", DType::kF32}});
}

bool experts_are_mxfp4(const Source& source) {
  bool any = false;
  for (size_t index = 0; const Parameter& parameter : source.model().parameters()) {
    const bool packed = source.storage(index++).encoding == Encoding::kMxfp4;
    if (parameter.role.is_expert_matrix() && !packed) return false;
    any |= packed;
  }
  return any;
}

}  // namespace

DType main_dtype(const Source& source) {
  std::map<DType, int64_t> values;
  for (size_t index = 0; const Parameter& parameter : source.model().parameters()) {
    const Encoding encoding = source.storage(index++).origin;
    if (!is_quantized(encoding)) values[exact_dtype(encoding)] += parameter.values();
  }
  return std::ranges::max_element(values, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

Arrangement::Arrangement(const Checkpoint& checkpoint, const Target& target)
    : form_(parse_layout(target.layout).first) {
  const Source& source = *checkpoint.source;
  const std::optional<DType> dtype = parse_dtype(target.dtype);
  const bool keep_quantized =
      choose<bool>("quantization", target.quant, {{"", !dtype}, {"keep", true}, {"none", false}});
  const bool holds_blocks = form_ == Form::kHf || form_ == Form::kOpenAi || form_ == Form::kEngine;
  packed_ = keep_quantized && holds_blocks && experts_are_mxfp4(source);
  launch_.flavor = parse_layout(target.layout).second;
  launch_.dtype = dtype.value_or(reloom::main_dtype(source));
  choose_layout(source.model(), target);
  tensors_ = output_tensors(source, layout_, dtype);
  for (OutputTensor& tensor : tensors_) {
    if (is_all_padding(*tensor.stored)) tensor.dtype = launch_.dtype;
  }
  note_losses(source);
  if (auto note = mtp_note(source.model(), layout_, *checkpoint.config)) notes_.push_back(*note);
}

void Arrangement::choose_layout(const Model& model, const Target& target) {
  const Architecture& architecture = model.architecture();
  const auto down_transposed = choose<std::optional<bool>>(
      "order of axes", target.down_proj, {{"", std::nullopt}, {"out-in", false}, {"in-out", true}});
  if (down_transposed && form_ != Form::kEngine) {
    fail(
        "the order of down_proj's axes is a choice of the sglang and vllm layouts; saved "
        "checkpoints never change");
  }
  if (packed_ && down_transposed == true)
    fail("MXFP4 blocks cannot be transposed; decode them first");
  if (form_ == Form::kMegatron) {
    launch_.layer_keys = choose<LayerKeys>("key scheme", target.layer_keys,
                                           {{"", default_layer_keys(architecture, launch_.flavor)},
                                            {"stacked", LayerKeys::kStacked},
                                            {"per-layer", LayerKeys::kPerLayer}});
    check_megatron_can_run(architecture, launch_);
    layout_ = megatron_layout(model, {.layer_keys = launch_.layer_keys});
    return;
  }
  if (!target.layer_keys.empty()) {
    fail("layer keys are a choice of the Megatron layouts, not of {}", target.layout);
  }
  if (form_ == Form::kHooked) {
    hooked_config(architecture);  // Refuses what HookedTransformer cannot compute.
    layout_ = hooked_layout(model);
    return;
  }
  if (form_ != Form::kOpenAi) {
    HfOptions options{.down_transposed = down_transposed, .mtp = form_ == Form::kHf};
    if (packed_) options.expert_forms.assign(architecture.layers.size(), ExpertForm::kMxfp4);
    if (form_ == Form::kModule && find_family(architecture.family).allows(ExpertForm::kFused)) {
      options.expert_forms.assign(architecture.layers.size(), ExpertForm::kFused);
    }
    layout_ = hf_layout(model, options);
    return;
  }
  openai_config(architecture);  // Refuses another family, or a setting that it cannot state.
  if (!packed_) {
    fail(
        "OpenAI's code loads MXFP4 experts only, so the openai layout needs a source that has "
        "them, and --quant keep");
  }
  layout_ = openai_layout(model);
}

void Arrangement::note_losses(const Source& source) {
  std::set<std::string> notes;
  std::set<std::pair<Encoding, DType>> seen;
  for (const OutputTensor& tensor : tensors_) {
    if (is_all_padding(*tensor.stored)) continue;
    const Encoding from = source.storage(tensor.stored->pieces.front().parameter).encoding;
    if (tensor.plane != Plane::kValues || !seen.emplace(from, tensor.dtype).second) continue;
    const bool exact = tensor.dtype == DType::kF32 || tensor.dtype == exact_dtype(from);
    if (is_quantized(from)) {
      notes.insert(fmt::format("MXFP4 experts are decoded to {}{}", name_of(tensor.dtype),
                               exact ? ", which holds them exactly" : ""));
    } else if (!exact) {
      notes.insert(
          fmt::format("{} values are rounded to {}", name_of(from), name_of(tensor.dtype)));
    }
  }
  notes_.assign(notes.begin(), notes.end());
}

}  // namespace reloom
