#include "save/quantizing.h"

#include <algorithm>
#include <utility>

#include "adapters/merged_source.h"
#include "adapters/survival.h"
#include "adapters/targets.h"
#include "base/json.h"
#include "base/text.h"
#include "codecs/registry.h"
#include "models/quantization.h"
#include "plan/copied_planes.h"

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

}  // namespace

CodecChoice::CodecChoice(const Checkpoint& checkpoint, const Target& target, DType dtype,
                         bool holds_codecs)
    : source_(*checkpoint.source), by_default_(target.quant.empty()) {
  if (target.quant == "none") return;
  if (by_default_ || target.quant == "keep") {
    // Most of an update would round straight back to the base's blocks.
    keeps_ = holds_codecs &&
             (!by_default_ || (target.dtype == "keep" && !changes_quantized_weights(checkpoint)));
    packs_experts_ = keeps_ && has_packed_experts(source_);
    return;
  }
  Scheme scheme = parse_scheme(target.quant);
  scheme.dtype = dtype;
  if (const auto names = encoder_names(); std::ranges::count(names, scheme.name) == 0) {
    fail("'{}' is not a supported quantization; the choices are keep, none, {}", target.quant,
         join(names, ", "));
  }
  if (!holds_codecs) fail("the {} layout cannot hold {}; write hf", target.layout, target.quant);
  named_ = codec_for(source_.model(), scheme, *checkpoint.config);
  packs_experts_ = named_->needs_rows;
}

std::optional<ExpertForm> CodecChoice::expert_form() const {
  if (packs_experts_) return ExpertForm::kPacked;
  const Model& model = source_.model();
  const Family& family = *model.settings().family;
  if (family.find(ExpertForm::kApart) == nullptr) return std::nullopt;
  // transformers joins no experts for a family whose releases it only turns.
  const bool turned = family.experts.front().places.front().transposed;
  if (named_) return turned ? ExpertForm::kSaved : ExpertForm::kApart;
  for (const StoredTensor& tensor : source_.layout()) {
    if (!keeps_ || !tensor.codec || !model[tensor.pieces.front().parameter].per_expert) continue;
    if (tensor.shape.size() == 2) return ExpertForm::kApart;
    return is_transposed(tensor) == turned ? ExpertForm::kSaved : ExpertForm::kInMemory;
  }
  return std::nullopt;
}

CodecPtr CodecChoice::codec_of(const StoredTensor& tensor) const {
  if (tensor.codec || (!named_ && !keeps_)) return nullptr;
  CodecPtr codec = named_;
  for (const Piece& piece : tensor.pieces) {
    if (piece.parameter == Piece::kPadding) return nullptr;
    if (named_) {
      if (!source_.model()[piece.parameter].is_projection()) return nullptr;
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
  const bool decodes = by_default_ && !std::ranges::all_of(chosen, is_free);
  for (StoredTensor* tensor : chosen) {
    if (decodes) {
      tensor->codec = nullptr;
    } else if (named_ && tensor->shape.size() > 2) {
      fail(
          "this family saves a layer's experts in one tensor, such as {}, which transformers does "
          "not load in {}; leave out --quant",
          tensor->name, named_->name);
    } else if (is_transposed(*tensor) && copied_planes(source_, *tensor).empty()) {
      fail(
          "quantized blocks cannot be transposed, as tensor {} is here; decode them first, with "
          "--quant none",
          tensor->name);
    }
  }
}

Json quantization_config(const Model& model, const Layout& layout) {
  const auto has_codec = [](const StoredTensor& tensor) { return tensor.codec != nullptr; };
  if (std::ranges::none_of(layout, has_codec)) return nullptr;
  CodecUsage usage;
  for (const StoredTensor& tensor : layout) {
    if (tensor.codec) {
      auto group = std::ranges::find_if(usage.groups, [&](const CodecUsage::Group& each) {
        return each.codec->decodes_like(*tensor.codec);
      });
      if (group == usage.groups.end()) group = usage.groups.insert(group, {tensor.codec, {}});
      group->modules.push_back(module_of(tensor.name));
      continue;
    }
    const size_t first = tensor.pieces.front().parameter;
    if (first == Piece::kPadding || !model[first].is_matrix()) continue;
    if (first != model.embedding()) {
      usage.plain_modules.push_back(module_of(tensor.name));
    } else if (model.is_tied()) {
      usage.plain_modules.emplace_back("lm_head");  // A tied head is a linear module too.
    }
  }
  return declare_codecs(usage);
}

}  // namespace reloom
