#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "open/shards.h"

namespace reloom {

// The weights that an inference server is about to be given. Servers drop what they do not expect
// and report success, so all that they would drop is refused here.
class Offer {
 public:
  // Values that are sent as they are, or encoded on the way if `quant` names a codec.
  Offer(std::shared_ptr<const Model> model, const std::string& quant);
  // Without `quant`, in the checkpoint's own encoding unless it is `decoded`.
  static Offer of_checkpoint(const Checkpoint& checkpoint, bool decoded, const std::string& quant);
  // For servers that read `folder` themselves. Reloom opens more forms of one than they load.
  static Offer of_folder(const Checkpoint& checkpoint, const fs::path& folder);

  // The codec's name, or nothing.
  [[nodiscard]] std::string quantization() const;
  [[nodiscard]] bool from_disk() const { return from_disk_; }
  // Whether one tensor holds all of a layer's experts, with gate and up in turns.
  [[nodiscard]] bool has_interleaved_experts() const;
  [[nodiscard]] bool breaks_vllm_reload() const;
  // The groups of tensors that SGLang joins within one request, and drops or rejects apart.
  [[nodiscard]] std::vector<std::vector<std::string>> joined_tensors() const;
  // Those that may hold infinities.
  [[nodiscard]] std::vector<std::string> unbounded_tensors() const;

  using Planes = std::vector<std::pair<std::string, Dims>>;
  // The planes of each tensor that is quantized, by the name that its values have unquantized.
  [[nodiscard]] std::map<std::string, Planes> packed_tensors() const;

  // `config` is the server's. `model_type` and `method` are what it says beside that, or empty.
  void require_served(Json config, const std::string& model_type, std::string method) const;
  // Refuses settings that vLLM's model has built in.
  void require_vllm_settings() const;
  // The same for SGLang, and models that it would not update whole.
  void require_sglang_settings(bool fused_fp8_attention) const;

 private:
  void take_stored_codec(const Source& source);
  [[nodiscard]] std::string_view how_to_decode() const;

  std::shared_ptr<const Model> model_;
  CodecPtr codec_;  // Of the experts.
  bool from_disk_ = false;
};

}  // namespace reloom
