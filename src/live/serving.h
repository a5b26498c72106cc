#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "live/served_encoding.h"
#include "open/shards.h"

namespace reloom {

// The weights that an inference server is about to be given. Servers drop what they do not expect
// and report success, so all that they would drop is refused here.
class Offer {
 public:
  explicit Offer(std::shared_ptr<const Model> model);
  static Offer of_checkpoint(const Checkpoint& checkpoint);
  // For servers that read `folder` themselves. Reloom opens more forms of one than they load.
  static Offer of_folder(const Checkpoint& checkpoint, const fs::path& folder);

  // What the caller knows of a server, beside its config.
  struct Server {
    std::string model_type;                // As it says, or empty.
    std::string method;                    // Of quantization, if one was named at launch.
    std::string quant;                     // A scheme that the user has asked for.
    const Checkpoint* release = nullptr;   // That the user has given, to write like.
    const Checkpoint* launched = nullptr;  // What it was launched on, if that can be read.
  };
  // In that server's encoding. Throws unless it would take all of the weights.
  [[nodiscard]] Offer to(const Json& config, const Server& server) const;

  // The name of the codec that it is sent in, or nothing.
  [[nodiscard]] std::string quantization() const { return codec_ ? codec_->name : ""; }
  // Whether that is the family's own for its experts, as GPT-OSS has one.
  [[nodiscard]] bool packs_experts() const;
  // For a Target. The first is empty if that is to be like the release.
  [[nodiscard]] const std::string& quant() const { return quant_; }
  [[nodiscard]] const std::vector<std::string>& quant_except() const { return quant_except_; }
  [[nodiscard]] bool from_disk() const { return from_disk_; }
  [[nodiscard]] bool has_experts() const;
  // Whether one tensor holds all of a layer's experts, with gate and up in turns.
  [[nodiscard]] bool has_interleaved_experts() const;
  [[nodiscard]] bool breaks_vllm_reload() const;
  // The groups of tensors that SGLang joins within one request, and drops or rejects apart.
  [[nodiscard]] std::vector<std::vector<std::string>> joined_tensors() const;

  // Refuses settings that vLLM's model has built in.
  void require_vllm_settings() const;
  // The same for SGLang, and models that it would not update whole.
  void require_sglang_settings(bool fused_fp8_attention) const;

 private:
  void require_model(Json config, const std::string& model_type) const;
  void choose_target(const ServedEncoding& served, const Server& server);

  std::shared_ptr<const Model> model_;
  std::shared_ptr<const Checkpoint> checkpoint_;  // Null for a live model.
  CodecPtr codec_;
  std::string quant_ = "none";
  std::vector<std::string> quant_except_;
  bool from_disk_ = false;
};

}  // namespace reloom
