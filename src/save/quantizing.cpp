#include "save/quantizing.h"

#include <algorithm>
#include <utility>

#include "adapters/merged_source.h"
#include "base/text.h"
#include "codecs/registry.h"
#include "layouts/carried.h"
#include "layouts/hf.h"
#include "models/quantization.h"
#include "models/tensor_names.h"
#include "plan/copied_planes.h"
#include "save/declaring.h"
#include "save/quant_patterns.h"

namespace reloom {
namespace {

// All of them, since nothing loads a mix.
bool has_packed_experts(const Source& source) {
  if (source.model().is_carried()) return false;
  const Format packed{.codec = packed_codec(*source.model().settings().family)};
  bool any = false;
  for (size_t index = 0; const Parameter& parameter : source.model().parameters()) {
    const Format& origin = source.storage(index++).origin;
    if (!parameter.is_expert_matrix()) continue;
    if (!packed.codec || origin != packed) return false;
    any = true;
  }
  return any;
}

bool has_patterns(const Target& target) {
  return !target.quant_only.empty() || !target.quant_except.empty();
}

bool is_transposed(const StoredTensor& tensor) {
  return std::ranges::any_of(tensor.pieces, &Piece::transposed);
}

// Whether its codec costs nothing that the source has not paid. It does where the source's blocks
// span two tensors, as those of fused experts may: new ones would round every value again.
bool keeps_its_values(const Source& source, const StoredTensor& tensor) {
  if (is_transposed(tensor) || !copied_planes(source, tensor).empty()) return true;
  const auto is_computed = [&](const Piece& piece) {
    return std::ranges::any_of(source.fragments(piece.parameter, piece.region[kExpert].begin),
                               [](const Fragment& fragment) { return fragment.coded == nullptr; });
  };
  return tensor.codec->writing == Codec::Writing::kByEncoding &&
         std::ranges::any_of(tensor.pieces, is_computed);
}

template <typename Test>
bool any_expert(const Model& model, const Test& test) {
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    if (model[index].is_expert_matrix() && test(index)) return true;
  }
  return false;
}

void check_fit(const StoredTensor& tensor) {
  try {
    tensor.check_codec();
  } catch (const Error& error) {
    const std::string_view experts = experts_module(tensor.name);
    const std::string_view module = experts.empty() ? parent_of(tensor.name) : experts;
    fail("{}. Choose another block, or leave it as it is with --quant-except {}", error.what(),
         shell_quote(module.substr(module.rfind('.') + 1)));
  }
}

}  // namespace

CodecChoice::CodecChoice(const Checkpoint& checkpoint, const Target& target, DType dtype,
                         bool holds_codecs)
    : checkpoint_(checkpoint), source_(*checkpoint.source), by_default_(target.quant.empty()) {
  const bool names_one = !by_default_ && target.quant != "keep" && target.quant != "none";
  if (!names_one && has_patterns(target)) {
    fail(
        "--quant-only and --quant-except choose what an encoding applies to; name one with "
        "--quant");
  }
  if (target.quant == "none") return;
  if (!names_one) {
    keeps_ = holds_codecs && (!by_default_ || target.dtype == "keep");
    // Most of an update would round straight back to the base's blocks.
    if (keeps_ && by_default_ && changes_quantized_weights(checkpoint)) {
      keeps_ = false;
      notes_.emplace_back(
          "the output is not quantized, since that would lose most of the adapter's update; "
          "--quant keep encodes it again");
    }
    packs_experts_ = keeps_ && has_packed_experts(source_);
    return;
  }
  const std::vector<std::string> names = encoder_names();
  if (std::ranges::count(names, parse_scheme(target.quant).name) == 0) {
    fail("'{}' is not a supported quantization; the choices are keep, none, {}", target.quant,
         join(names, ", "));
  }
  if (!holds_codecs) fail("the {} layout cannot hold {}; write hf", target.layout, target.quant);
  choose_named(target, dtype);
}

void CodecChoice::choose_named(const Target& target, DType dtype) {
  const Model& model = source_.model();
  Scheme scheme = parse_scheme(target.quant);
  scheme.dtype = dtype;
  named_ = codec_for(model, scheme, *checkpoint_.config);
  beside_experts_ = dialect_of(*named_).beside_experts(named_);
  packs_experts_ = named_->needs_rows;
  if (packs_experts_) {
    if (!has_patterns(target)) return;
    fail("{} in this model holds every expert and nothing else, so it takes no patterns",
         named_->name);
  }
  // Patterns name modules, so they meet experts one by one.
  chosen_ = choose_quantized(
      checkpoint_,
      model.is_carried() ? carried_layout(model) : hf_layout(model, {ExpertForm::kApart}), target);
  if (model.is_carried()) return;
  const Family& family = *model.settings().family;
  for (const bool quantized : {true, false}) {
    if (!any_expert(model, [&](size_t index) { return chosen_[index] == quantized; })) continue;
    if (const CodecPtr packed = packed_codec(family); packed && quantized) {
      fail(
          "transformers and the engines load {}'s experts in no encoding but --quant {}. To "
          "quantize only the rest in {}, add --quant-except experts",
          family.model_type, packed->name, named_->name);
    }
    std::string note = note_on_experts(family, *named_, quantized);
    if (!note.empty()) notes_.push_back(std::move(note));
  }
}

std::optional<ExpertForm> CodecChoice::expert_form() const {
  if (packs_experts_) return ExpertForm::kPacked;
  const Model& model = source_.model();
  const Family& family = *model.settings().family;
  const auto is_quantized = [&](size_t index) {
    if (named_) return static_cast<bool>(chosen_[index]);
    const CodecPtr& own = source_.storage(index).origin.codec;
    return keeps_ && own && !own->needs_rows;
  };
  if (family.find(ExpertForm::kApart) == nullptr || !any_expert(model, is_quantized)) {
    return std::nullopt;
  }
  const bool turned = family.experts.front().places.front().transposed;
  const Source& opened = checkpoint_.unmerged ? *checkpoint_.unmerged : source_;
  for (const StoredTensor& tensor : opened.layout()) {
    if (!keeps_ || !tensor.codec || tensor.shape.size() == 2) continue;
    return is_transposed(tensor) == turned ? ExpertForm::kSaved : ExpertForm::kInMemory;
  }
  return ExpertForm::kApart;
}

CodecPtr CodecChoice::codec_of(const StoredTensor& tensor) const {
  if (tensor.codec || (named_ ? packs_experts_ : !keeps_)) return nullptr;
  CodecPtr codec = experts_module(tensor.name).empty() ? beside_experts_ : named_;
  for (const Piece& piece : tensor.pieces) {
    if (piece.parameter == Piece::kPadding) return nullptr;
    if (named_) {
      if (!chosen_[piece.parameter]) return nullptr;
      continue;
    }
    const CodecPtr& own = source_.storage(piece.parameter).origin.codec;
    if (!own || (codec && !codec->decodes_like(*own))) return nullptr;
    codec = own;
  }
  return codec->needs_rows || codec->writing == Codec::Writing::kNever ? nullptr : codec;
}

void CodecChoice::apply(Layout& layout) const {
  std::vector<StoredTensor*> chosen;
  for (StoredTensor& tensor : layout) {
    if (CodecPtr codec = codec_of(tensor)) chosen.emplace_back(&tensor)->codec = std::move(codec);
  }
  const auto is_free = [&](const StoredTensor* each) { return keeps_its_values(source_, *each); };
  // No config but the source's declares an encoding that Reloom only copies.
  const auto is_copied = [](const StoredTensor* each) {
    return each->codec->writing != Codec::Writing::kByEncoding;
  };
  const bool decodes =
      by_default_ &&
      (!std::ranges::all_of(chosen, is_free) ||
       (std::ranges::any_of(chosen, is_copied) && !keeps_quantization(checkpoint_, layout)));
  for (StoredTensor* tensor : chosen) {
    if (decodes) {
      tensor->codec = nullptr;
    } else if (named_) {
      check_fit(*tensor);
    } else if (is_transposed(*tensor) && copied_planes(source_, *tensor).empty()) {
      fail(
          "quantized blocks cannot be transposed, as tensor {} is here; decode them first, with "
          "--quant none",
          tensor->name);
    }
  }
}

}  // namespace reloom
