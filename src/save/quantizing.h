#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "models/family.h"
#include "reloom/reloom.h"

namespace reloom {

// Which of a target's tensors are quantized, and by which codec: from its `quant`, its patterns and
// its `dtype`.
class CodecChoice {
 public:
  // `dtype` is that of the other tensors. `holds_codecs` says whether the target's layout can be
  // quantized.
  CodecChoice(const Checkpoint& checkpoint, const Target& target, DType dtype, bool holds_codecs);

  // Whether the layout is to be made from the family's rows for packed experts.
  [[nodiscard]] bool packs_experts() const { return packs_experts_; }
  // The rows that quantized experts need, if the family has several forms.
  [[nodiscard]] std::optional<ExpertForm> expert_form() const;
  // Gives codecs to the other tensors of a Hugging Face or carried layout: the named one to those
  // that are chosen, or to each what the source has it in.
  void apply(Layout& layout) const;
  // Of what loaders make of the result.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

 private:
  void choose_named(const Target& target, DType dtype);
  [[nodiscard]] CodecPtr codec_of(const StoredTensor& tensor) const;

  const Checkpoint& checkpoint_;
  const Source& source_;
  CodecPtr named_;
  CodecPtr beside_experts_;   // What the name means for other projections.
  std::vector<bool> chosen_;  // For `named_`, by parameter.
  std::vector<std::string> notes_;
  bool keeps_ = false;
  bool by_default_ = false;
  bool packs_experts_ = false;
};

}  // namespace reloom
