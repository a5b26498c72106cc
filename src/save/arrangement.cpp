#include "save/arrangement.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <tuple>

#include "base/choice.h"
#include "base/json.h"
#include "checkpoint/calibration.h"
#include "layouts/carried.h"
#include "layouts/expert_orientation.h"
#include "layouts/hf.h"
#include "layouts/hooked.h"
#include "layouts/idle.h"
#include "layouts/megatron/layout.h"
#include "layouts/mtp.h"
#include "layouts/openai.h"
#include "models/automodel_models.h"
#include "models/modules/score_head.h"
#include "save/casting.h"
#include "save/declaring.h"
#include "save/like.h"
#include "save/unshifting.h"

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

// Before a dtype, for an engine: that one, but for what is_fine_vector().
constexpr std::string_view kMixed = "mixed-";

// Engines hold some, such as rates of decay, in f32 whatever their dtype, and round the others.
bool is_fine_vector(const Source& source, const OutputTensor& tensor) {
  const size_t first = tensor.stored->pieces.front().parameter;
  return first != Piece::kPadding && source.model()[first].use == Use::kVector &&
         plain_output_tensor(source, *tensor.stored, std::nullopt).dtype == DType::kF32;
}

// Whoever calls torch.save does not write the config, as save_pretrained does.
bool misstates_dtype(const Checkpoint& checkpoint, DType dtype) {
  const auto format = checkpoint.details.find("format");
  if (format == checkpoint.details.end() || format->second != "torch.save") return false;
  const Json* stated = find_value(*checkpoint.config, "dtype");
  if (stated == nullptr) stated = find_value(*checkpoint.config, "torch_dtype");
  return stated != nullptr && *stated != info(dtype).torch;
}

void check_head(const Model& model, Form form, const std::string& layout) {
  const ScoreHead head = score_head(model.settings());
  const bool served = head.replaces() && !head.renamed;
  if (head.form == ScoreHead::kNone ||
      (form != Form::kOpenAi && form != Form::kHooked && (form != Form::kEngine || served))) {
    return;
  }
  fail("the {} layout has no place for the model's score head, {}; write hf or Megatron", layout,
       head.module());
}

Layout layout_for_trainer(const Model& model, const MegatronLaunch& launch) {
  const MegatronOptions options{.layer_keys = launch.layer_keys};
  Settings settings = model.settings();
  if (launch.flavor != MegatronFlavor::kSlime || has_language_head(settings) ||
      settings[kScoreBias]) {
    return megatron_layout(model, options);
  }
  // slime starts the whole head afresh if it finds no bias, so it gets one of zeros.
  settings.set(kScoreBias, true);
  const Model padded(settings);
  return idle_as_padding(megatron_layout(padded, options), padded, model);
}

}  // namespace

DType main_dtype(const Source& source) {
  std::map<DType, int64_t> values;
  for (size_t index = 0; const Parameter& parameter : source.model().parameters()) {
    const Format& origin = source.storage(index++).origin;
    if (!origin.codec) values[origin.dtype] += parameter.values();
  }
  if (values.empty()) return source.storage(0).origin.dtype;
  return std::ranges::max_element(values, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

Arrangement::Arrangement(const Checkpoint& checkpoint, const Target& target,
                         const Checkpoint* release)
    : form_(parse_layout(target.layout).first) {
  if (target.like || release != nullptr) {
    follow(checkpoint, target, release);
    return;
  }
  const Source& source = *checkpoint.source;
  const bool mixed = form_ == Form::kEngine && target.dtype.starts_with(kMixed);
  const std::optional<DType> dtype = parse_dtype(target.dtype.substr(mixed ? kMixed.size() : 0));
  if (source.model().is_carried()) {
    carry(checkpoint, target, dtype);
    return;
  }
  const bool holds_blocks = form_ == Form::kHf || form_ == Form::kOpenAi || form_ == Form::kEngine;
  launch_.flavor = parse_layout(target.layout).second;
  launch_.dtype = dtype.value_or(reloom::main_dtype(source));
  const CodecChoice codecs(checkpoint, target, launch_.dtype, holds_blocks);
  choose_layout(source.model(), target, codecs);
  tensors_ = output_tensors(source, layout_, dtype);
  for (OutputTensor& tensor : tensors_) {
    if (is_all_padding(*tensor.stored)) tensor.dtype = launch_.dtype;
    if (mixed && is_fine_vector(source, tensor)) tensor.dtype = DType::kF32;
  }
  note_losses(checkpoint);
  // Only Megatron's files: the tensors of live ranks cannot be read yet.
  if (!dtype && checkpoint.layer_keys) narrow_unshifted(source, tensors_);
  std::ranges::copy(codecs.notes(), std::back_inserter(notes_));
  if (auto note = mtp_note(source.model(), layout_, *checkpoint.config)) notes_.push_back(*note);
  add_calibration(checkpoint);
}

void Arrangement::carry(const Checkpoint& checkpoint, const Target& target,
                        std::optional<DType> dtype) {
  const Model& model = checkpoint.model();
  if (form_ != Form::kHf && form_ != Form::kAutomodel) {
    std::ignore = model.family(fmt::format("the {} layout", target.layout));
  }
  check_choices(target);
  Casting casting = cast_carried(checkpoint, dtype);
  if (casting.quantized && !target.quant.empty() && target.quant != "keep") {
    fail("Reloom cannot decode the quantized tensors of this carried model; leave out --quant {}",
         target.quant);
  }
  const CodecChoice codecs(checkpoint, target, casting.main, form_ == Form::kHf);
  launch_.dtype = casting.main;
  states_dtype_ = dtype || checkpoint.layout != "hf" || misstates_dtype(checkpoint, casting.main);
  layout_ = carried_layout(model);
  codecs.apply(layout_);
  tensors_ = output_tensors(*checkpoint.source, layout_, std::nullopt);
  for (OutputTensor& tensor : tensors_) {
    if (tensor.plane != kValues) continue;
    tensor.dtype = casting.dtypes[tensor.stored->pieces.front().parameter];
  }
  note_losses(checkpoint);
  std::ranges::copy(codecs.notes(), std::back_inserter(notes_));
  std::ranges::move(casting.notes, std::back_inserter(notes_));
  add_calibration(checkpoint);
}

void Arrangement::follow(const Checkpoint& checkpoint, const Target& target,
                         const Checkpoint* release) {
  if (release == nullptr) fail("only converting writes a model like a release");
  check_like_target(target);
  if (!target.down_proj.empty()) fail("a release decides the order of down_proj's axes");
  check_choices(target);
  const auto likeness = std::make_shared<Likeness>(checkpoint, *release, form_ == Form::kEngine);
  likeness_ = likeness;
  launch_.dtype = reloom::main_dtype(*release->source);
  layout_ = likeness->take_layout();
  tensors_ = likeness->tensors(*checkpoint.source, layout_);
  note_losses(checkpoint);
  std::ranges::copy(likeness->notes(), std::back_inserter(notes_));
}

void Arrangement::check_choices(const Target& target) const {
  if (!target.down_proj.empty() && form_ != Form::kEngine) {
    fail(
        "the order of down_proj's axes is a choice of the sglang and vllm layouts; saved "
        "checkpoints never change");
  }
  if (!target.layer_keys.empty() && form_ != Form::kMegatron) {
    fail("layer keys are a choice of the Megatron layouts, not of {}", target.layout);
  }
}

void Arrangement::choose_layout(const Model& model, const Target& target,
                                const CodecChoice& codecs) {
  const auto down_transposed = choose<std::optional<bool>>(
      "order of axes", target.down_proj, {{"", std::nullopt}, {"out-in", false}, {"in-out", true}});
  check_choices(target);
  check_head(model, form_, target.layout);
  if (codecs.packs_experts() && down_transposed == true)
    fail("quantized blocks cannot be transposed; decode them first");
  if (form_ == Form::kMegatron) {
    launch_.layer_keys = choose<LayerKeys>("key scheme", target.layer_keys,
                                           {{"", default_layer_keys(model, launch_.flavor)},
                                            {"stacked", LayerKeys::kStacked},
                                            {"per-layer", LayerKeys::kPerLayer},
                                            {"undoubled", LayerKeys::kUndoubled}});
    check_megatron_can_run(model, launch_);
    layout_ = layout_for_trainer(model, launch_);
    return;
  }
  if (form_ == Form::kHooked) {
    hooked_config(model);  // Refuses what HookedTransformer cannot compute.
    layout_ = hooked_layout(model);
    return;
  }
  if (form_ != Form::kOpenAi) {
    HfOptions options{.down_transposed = down_transposed,
                      .mtp = form_ == Form::kHf || form_ == Form::kAutomodel};
    if (form_ != Form::kEngine) options.experts = form_for_transformers(model);
    options.experts = codecs.expert_form().value_or(options.experts);
    if (form_ == Form::kModule ||
        (form_ == Form::kAutomodel && automodel_resumes_as_held(*model.settings().family))) {
      options.experts = ExpertForm::kInMemory;
    }
    layout_ = hf_layout(model, options);
    codecs.apply(layout_);
    return;
  }
  openai_config(model);  // Refuses another family, or a setting that it cannot state.
  if (!codecs.packs_experts()) {
    fail(
        "OpenAI's code loads MXFP4 experts only, so the openai layout needs --quant mxfp4, or a "
        "source that has them and no adapter that changes them");
  }
  layout_ = openai_layout(model);
}

void Arrangement::add_calibration(const Checkpoint& checkpoint) {
  if (checkpoint.calibration.empty()) return;
  // They go only with the quantization_config that promises them.
  const Container scales =
      keeps_quantization(checkpoint, layout_) ? kept_calibration(checkpoint, layout_) : Container();
  if (scales.empty()) notes_.push_back(lost_calibration_note(checkpoint));
  std::ranges::move(loose_tensors(scales), std::back_inserter(tensors_));
}

void Arrangement::note_losses(const Checkpoint& checkpoint) {
  const Source& source = *checkpoint.source;
  const std::string_view computed = checkpoint.unmerged ? "merged" : "decoded";
  std::set<std::string> notes;
  std::set<std::tuple<const Codec*, DType, Encoding, DType>> seen;
  for (const OutputTensor& tensor : tensors_) {
    if (tensor.plane != kValues || is_all_padding(*tensor.stored)) continue;
    if (!is_weight_dtype(tensor.dtype)) continue;
    const Storage& storage = source.storage(tensor.stored->pieces.front().parameter);
    const auto& [stored, codec] = storage.origin;
    if (!seen.emplace(codec.get(), stored, storage.encoding, tensor.dtype).second) continue;
    const DType from = exact_dtype(storage.encoding);
    const bool exact = tensor.dtype == DType::kF32 || tensor.dtype == from;
    if (codec) {
      notes.insert(fmt::format("{} are decoded to {}, which {}", codec->label,
                               name_of(tensor.dtype),
                               exact ? "holds them exactly" : "rounds them"));
    } else if (!exact) {
      notes.insert(fmt::format("{} values are rounded to {}",
                               from == stored ? name_of(from) : computed, name_of(tensor.dtype)));
    }
  }
  notes_.assign(notes.begin(), notes.end());
}

}  // namespace reloom
