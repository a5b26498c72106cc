#include "save/quantizing.h"

#include "adapters/merged_source.h"
#include "adapters/survival.h"
#include "base/choice.h"
#include "base/json.h"
#include "source/fp8_source.h"

namespace reloom {
namespace {

enum class Wish : std::uint8_t { kKeep, kNone, kMxfp4, kFp8 };

// MXFP4 only if all the experts are, since nothing loads a mix.
std::optional<Quantization> own_quantization(const Checkpoint& checkpoint) {
  const Source& source = *checkpoint.source;
  std::map<Encoding, int> counts;
  int expert_matrices = 0;
  for (size_t index = 0; const Parameter& parameter : source.model().parameters()) {
    ++counts[source.storage(index++).origin];
    expert_matrices += parameter.is_expert_matrix() ? 1 : 0;
  }
  if (counts[Encoding::kFp8] > 0) {
    const auto declared = read_quantization(*checkpoint.config, source.model().settings());
    return Quantization{Encoding::kFp8, declared ? declared->block : Fp8Block{}};
  }
  if (expert_matrices == 0 || counts[Encoding::kMxfp4] != expert_matrices) return std::nullopt;
  return Quantization{Encoding::kMxfp4};
}

// As where fused experts' blocks span gate and up. New blocks would round every value again.
bool has_blocks_across_matrices(const Source& source) {
  for (size_t parameter = 0; parameter < source.model().parameters().size(); ++parameter) {
    if (source.storage(parameter).origin != Encoding::kFp8) continue;
    for (const Fragment& fragment : source.fragments(parameter, 0)) {
      const auto* blob = dynamic_cast<const Fp8Blob*>(&fragment.values->blob());
      const bool fused = blob != nullptr && blob->codes().shape.size() > 2;
      if (fused && blob->planes_of(fragment.piece) == nullptr) return true;
    }
  }
  return false;
}

Json fp8_config(const Checkpoint& checkpoint, Fp8Block block,
                std::span<const OutputTensor> tensors) {
  Json plain = Json::array();
  for (const OutputTensor& tensor : tensors) {
    const size_t first = tensor.stored->pieces.front().parameter;
    if (tensor.plane != Plane::kValues || !checkpoint.model()[first].is_matrix()) continue;
    // A tied head is a linear module too.
    const bool embedding = first == checkpoint.model().embedding();
    if (embedding && !checkpoint.model().is_tied()) continue;
    plain.push_back(embedding ? "lm_head" : tensor.name().substr(0, tensor.name().rfind('.')));
  }
  Json settings = {{"quant_method", "fp8"},
                   {"fmt", "e4m3"},
                   {"activation_scheme", "dynamic"},
                   {"weight_block_size", {block.rows, block.columns}},
                   {"modules_to_not_convert", std::move(plain)}};
  if (has_power_of_two_scales(checkpoint)) settings["scale_fmt"] = "ue8m0";
  return settings;
}

}  // namespace

std::optional<Quantization> choose_quantization(const Checkpoint& checkpoint, const Target& target,
                                                bool holds_blocks) {
  // Most of an update would round straight back to the base's blocks.
  const bool keeps = target.dtype == "keep" && !changes_quantized_weights(checkpoint) &&
                     !has_blocks_across_matrices(*checkpoint.source);
  const auto wish = choose<Wish>("quantization", target.quant,
                                 {{"", keeps ? Wish::kKeep : Wish::kNone},
                                  {"keep", Wish::kKeep},
                                  {"none", Wish::kNone},
                                  {"mxfp4", Wish::kMxfp4},
                                  {"fp8-block", Wish::kFp8}});
  if (wish == Wish::kKeep && holds_blocks) return own_quantization(checkpoint);
  if (wish == Wish::kKeep || wish == Wish::kNone) return std::nullopt;
  if (!holds_blocks) fail("the {} layout cannot hold {}; write hf", target.layout, target.quant);
  const Encoding encoding = wish == Wish::kFp8 ? Encoding::kFp8 : Encoding::kMxfp4;
  require_encoding(encoding, checkpoint.model().settings());
  return Quantization{encoding};
}

bool has_power_of_two_scales(const Checkpoint& checkpoint) {
  const Json* own = find_value(*checkpoint.config, "quantization_config");
  return own != nullptr && optional_value<std::string>(*own, "scale_fmt") == "ue8m0";
}

void mark_fp8(const Source& source, bool all, Layout& layout) {
  for (StoredTensor& tensor : layout) {
    const size_t parameter = tensor.pieces.front().parameter;
    const bool wanted = all ? source.model()[parameter].is_projection()
                            : source.storage(parameter).origin == Encoding::kFp8;
    if (!wanted) continue;
    if (tensor.shape.size() != 2 || tensor.pieces.size() != 1 || tensor.pieces[0].transposed()) {
      fail("tensor {} cannot be written in FP8 in this layout; decode it with --quant none",
           tensor.name);
    }
    tensor.scales_name = tensor.name + std::string(kFp8ScalesSuffix);
  }
}

Json quantization_config(const Checkpoint& checkpoint, const Quantization& quantization,
                         std::span<const OutputTensor> tensors) {
  if (quantization.encoding == Encoding::kFp8)
    return fp8_config(checkpoint, quantization.block, tensors);
  return {
      {"quant_method", "mxfp4"},
      {"modules_to_not_convert",
       {"model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"}}};
}

std::vector<std::string> quantization_notes(std::span<const QuantizationError> errors) {
  std::vector<std::string> notes;
  for (const auto& [parameter, error, survived] : errors) {
    std::string note =
        fmt::format("{}: quantized with an error of {:.2f}%", parameter, 100 * error);
    if (survived && *survived > 2 - kLeastSurvival) {
      note = fmt::format("warning: {}, which outweighs the update", note);
    } else if (survived) {
      note = fmt::format("{}{}; {:.1f}% of the update survived, and {:.1f}% was lost",
                         *survived < kLeastSurvival ? "warning: " : "", note, 100 * *survived,
                         100 * std::max(1 - *survived, 0.0));
    }
    notes.push_back(std::move(note));
  }
  return notes;
}

}  // namespace reloom
