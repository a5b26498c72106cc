#pragma once

#include <string_view>
#include <vector>

#include "models/parameter.h"
#include "models/settings.h"

namespace reloom {

struct MatrixTraits {
  Use use = Use::kProjection;
  bool bias = false;    // It has one, named with ".bias" after it.
  int64_t experts = 0;  // If each of this many has its own.
  Rotated rotated{};
};

// What modules declare their parameters to. Names are within the current layer.
class ModelBuilder {
 public:
  static std::vector<Parameter> build(const Settings& settings);
  // Those of the towers that feed the language model, even if kTextAlone leaves them out.
  static std::vector<Parameter> build_towers(const Settings& settings);

  void matrix(std::string_view name, int64_t rows, int64_t columns,
              const MatrixTraits& traits = {});
  // The reference lasts until the next parameter is added.
  Parameter& tensor(std::string_view name, const Dims& shape, Use use, int64_t experts = 0);
  // The language model's are centred on zero if kCentredNorms says so.
  Parameter& norm(std::string_view name, int64_t size);

  // For a module that holds layers: where the parameters that follow belong.
  void enter(Tower tower, int layer);
  // Adds those of the family's modules that are in the current layer.
  void add_layer();

  [[nodiscard]] int layer() const { return layer_; }
  // Of a parameter that has been added, by its whole name.
  [[nodiscard]] size_t index(std::string_view name) const;

 private:
  explicit ModelBuilder(const Settings& settings) : settings_(settings) {}
  void add_outer(const Module& module);

  const Settings& settings_;
  std::vector<Parameter> parameters_;
  const Module* module_ = nullptr;
  Tower tower_ = Tower::kMain;
  int layer_ = kNoLayer;
  int block_ = kNoLayer;
  int blocks_ = 0;
};

}  // namespace reloom
