#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "checkpoint/checkpoint.h"
#include "models/family.h"
#include "reloom/reloom.h"

namespace reloom {

// Which of a target's tensors are quantized, and by which codec: from its `quant` and `dtype`.
class CodecChoice {
 public:
  // `dtype` is that of the other tensors. `holds_codecs` says whether the target's layout can be
  // quantized.
  CodecChoice(const Checkpoint& checkpoint, const Target& target, DType dtype, bool holds_codecs);

  // Whether the layout is to be made from the family's rows for packed experts.
  [[nodiscard]] bool packs_experts() const { return packs_experts_; }
  // The rows that quantized experts need, if the family has several forms.
  [[nodiscard]] std::optional<ExpertForm> expert_form() const;
  // Gives codecs to the other tensors of a Hugging Face layout: the named one to every projection,
  // or to each what the source has it in.
  void apply(Layout& layout) const;

 private:
  [[nodiscard]] CodecPtr codec_of(const StoredTensor& tensor) const;

  const Source& source_;
  CodecPtr named_;
  bool keeps_ = false;
  bool by_default_ = false;
  bool packs_experts_ = false;
};

// What a config must say of the layout's codecs. Null if it has none.
Json quantization_config(const Model& model, const Layout& layout);

}  // namespace reloom
