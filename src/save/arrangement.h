#pragma once

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "layouts/megatron/launch.h"
#include "plan/output_tensor.h"
#include "save/quantizing.h"

namespace reloom {

class Likeness;

// A checkpoint's weights as a Target asks for them: which tensors, holding what, in which dtype.
class Arrangement {
 public:
  enum class Form : std::uint8_t { kHf, kOpenAi, kHooked, kAutomodel, kMegatron, kEngine, kModule };

  // `release` is `target.like`. With one, no value of the checkpoint is read here.
  Arrangement(const Checkpoint& checkpoint, const Target& target,
              const Checkpoint* release = nullptr);
  Arrangement(const Arrangement&) = delete;
  Arrangement& operator=(const Arrangement&) = delete;
  ~Arrangement() = default;

  [[nodiscard]] Form form() const { return form_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  // In the layout's order, and one for each of its tensors unless some have a codec. Those that
  // hold no parameter, such as scales of activations, come last.
  [[nodiscard]] const std::vector<OutputTensor>& tensors() const { return tensors_; }
  // The dtype of most of the unquantized values.
  [[nodiscard]] DType main_dtype() const { return launch_.dtype; }
  // False where a carried model's own config says enough.
  [[nodiscard]] bool states_dtype() const { return states_dtype_; }
  // Null unless it is like a release.
  [[nodiscard]] const Likeness* likeness() const { return likeness_.get(); }
  // For Megatron's forms.
  [[nodiscard]] const MegatronLaunch& launch() const { return launch_; }
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

 private:
  void carry(const Checkpoint& checkpoint, const Target& target, std::optional<DType> dtype);
  void follow(const Checkpoint& checkpoint, const Target& target, const Checkpoint* release);
  void check_choices(const Target& target) const;
  void choose_layout(const Model& model, const Target& target, const CodecChoice& codecs);
  void add_calibration(const Checkpoint& checkpoint);
  void note_losses(const Checkpoint& checkpoint);

  Form form_;
  MegatronLaunch launch_;
  bool states_dtype_ = true;
  std::shared_ptr<const Likeness> likeness_;
  Layout layout_;
  std::vector<OutputTensor> tensors_;
  std::vector<std::string> notes_;
};

// The dtype that most of a source's values have, or decode to.
DType main_dtype(const Source& source);

}  // namespace reloom
