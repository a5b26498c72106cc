#pragma once

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace reloom {

// How a server holds a model's weights, as its config says.
class ServedEncoding {
 public:
  // `method` is one that was named at launch, or empty. Throws if Reloom cannot write the encoding.
  ServedEncoding(std::shared_ptr<const Model> model, const Json& config, const std::string& method);

  // That of the experts, or else the first. Null if nothing is quantized.
  [[nodiscard]] const CodecPtr& codec() const { return codec_; }
  // Why only a checkpoint in this encoding shows how to write it. Empty if the next two do.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  // For `--quant` and `--quant-except`.
  [[nodiscard]] const std::string& scheme() const { return scheme_; }
  [[nodiscard]] const std::vector<std::string>& exceptions() const { return exceptions_; }

  // Whether `--quant` with this text writes it too, perhaps with other rounding.
  [[nodiscard]] bool is_written_by(const std::string& scheme) const;
  [[nodiscard]] bool is_declared_by(const Checkpoint& checkpoint) const;
  // How a checkpoint's tensors differ from what the server takes. Empty if they do not.
  [[nodiscard]] std::string difference_of(const Checkpoint& checkpoint) const;

 private:
  void follow(const Json& config);

  std::shared_ptr<const Model> model_;
  std::shared_ptr<const Json> settings_;
  CodecPtr codec_;
  std::string obstacle_;
  std::string scheme_ = "none";
  std::vector<std::string> exceptions_;
  std::vector<CodecPtr> held_in_;  // By parameter.
};

}  // namespace reloom
