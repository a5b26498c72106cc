#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "runtime/activations.h"
#include "runtime/architecture.h"
#include "runtime/projector.h"
#include "runtime/routing.h"

namespace reloom {

// What the parts of one forward pass share.
struct PassContext {
  Projector& projector;
  const Architecture& architecture;
  const Tokens& tokens;
  int64_t length;  // Of each sequence.
  Routing* given;  // May be null.
};

// Applies parameters, by their names within a layer, to a row for each token.
class Layerwise {
 public:
  explicit Layerwise(const PassContext& pass) : pass_(pass) {}
  Layerwise(const Layerwise&) = delete;
  Layerwise& operator=(const Layerwise&) = delete;
  virtual ~Layerwise() = default;

 protected:
  [[nodiscard]] const PassContext& pass() const { return pass_; }
  [[nodiscard]] const Architecture& architecture() const { return pass_.architecture; }
  [[nodiscard]] Projector& projector() const { return pass_.projector; }
  [[nodiscard]] const Model& model() const { return pass_.projector.model(); }
  [[nodiscard]] const Settings& settings() const { return model().settings(); }
  [[nodiscard]] Team& team() const { return pass_.projector.team(); }

  // All of a small parameter, row-major, or nothing if the layer has none. A norm that is centred
  // on zero comes with its 1 added.
  [[nodiscard]] std::vector<float> read(int layer, std::string_view name) const;
  // `out` may be `in`.
  void normalise(int layer, std::string_view norm, const Activations& in, Activations& out) const;

  // What `project` multiplies: the first `width` values of each row, or all.
  void take_input(const Activations& from, int64_t width = 0);
  [[nodiscard]] const Operand& input() const { return input_; }
  // With the matrix's bias, if it has one.
  void project(int layer, std::string_view matrix, Activations& out);
  // That product, convolved by `taps` and their bias, if they have one, and then SiLU.
  void project_and_convolve(int layer, std::string_view matrix, std::string_view taps,
                            Activations& out);
  // Adds the plain product of `from` to `sum`.
  void add_projection(int layer, std::string_view matrix, const Activations& from,
                      Activations& sum);

 private:
  PassContext pass_;
  Operand input_;
  Activations product_;
};

// What one module computes, in any layer that has it.
class Step : public Layerwise {
 public:
  // `half` is what the names of its norms start with: "attention" or "mlp".
  Step(const PassContext& pass, std::string_view half) : Layerwise(pass), half_(half) {}

  [[nodiscard]] std::string_view half() const { return half_; }
  // Adds its output for `normed` to `sum`.
  virtual void add(int layer, const Activations& normed, Activations& sum) = 0;

 private:
  std::string_view half_;
};

}  // namespace reloom
