#include "models/builder.h"

#include <utility>

#include "models/family.h"
#include "models/modules/decoder.h"
#include "models/modules/hyper_connections.h"

namespace reloom {
namespace {

// Keeps sums of sizes in bytes far from overflowing.
constexpr int64_t kMostValues = int64_t{1} << 42;

}  // namespace

std::vector<Parameter> ModelBuilder::build(const Settings& settings) {
  ModelBuilder model(settings);
  for (const Module* module : settings.family->modules) {
    if (!module->feeds || !settings[kTextAlone]) model.add_outer(*module);
  }
  return std::move(model.parameters_);
}

std::vector<Parameter> ModelBuilder::build_towers(const Settings& settings) {
  ModelBuilder model(settings);
  for (const Module* module : settings.family->modules) {
    if (module->feeds) model.add_outer(*module);
  }
  return std::move(model.parameters_);
}

void ModelBuilder::add_outer(const Module& module) {
  if (module.in_layer != nullptr || module.build == nullptr) return;
  module_ = &module;
  enter(Tower::kMain, kNoLayer);
  module.build(settings_, *this);
}

void ModelBuilder::matrix(std::string_view name, int64_t rows, int64_t columns,
                          const MatrixTraits& traits) {
  tensor(name, {rows, columns}, traits.use, traits.experts).rotated = traits.rotated;
  if (!traits.bias) return;
  Parameter& bias = tensor(std::string(name) + ".bias", {rows}, traits.use, traits.experts);
  bias.bias = true;
  bias.rotated = traits.rotated;
}

Parameter& ModelBuilder::tensor(std::string_view name, const Dims& shape, Use use,
                                int64_t experts) {
  Parameter& parameter = parameters_.emplace_back(Parameter{
      .name = parameter_name(tower_, layer_, name), .layer = layer_, .tower = tower_, .use = use});
  parameter.stem = parameter.name.size() - name.size();
  parameter.module = module_;
  parameter.block = block_;
  parameter.per_expert = experts > 0;
  if (experts > 0) parameter.shape.push_back(experts);
  for (const int64_t size : shape) parameter.shape.push_back(size);
  if (volume(parameter.shape) > kMostValues) {
    fail("the config gives {} more than {} values", parameter.name, kMostValues);
  }
  const int64_t rows = shape.empty() ? 1 : shape[0];
  if (volume(shape) == 0) fail("the config leaves {} empty", parameter.name);
  parameter.size = {std::max<int64_t>(experts, 1), rows, volume(shape) / rows};
  return parameter;
}

Parameter& ModelBuilder::norm(std::string_view name, int64_t size) {
  Parameter& parameter = tensor(name, {size}, Use::kNorm);
  parameter.keep_f32 = settings_[kHyperConnected];  // As transformers holds them.
  parameter.centred = settings_[kCentredNorms] && parameter.is_text();
  return parameter;
}

void ModelBuilder::enter(Tower tower, int layer) {
  // Each layer of multi-token prediction is a small model of its own.
  if (tower != tower_ || tower == Tower::kMtp) blocks_ = 0;
  tower_ = tower;
  layer_ = layer;
}

void ModelBuilder::add_layer() {
  const Module* holder = module_;
  for (const Module* module : settings_.family->modules) {
    if (module->in_layer == nullptr || !module->in_layer(settings_, layer_)) continue;
    module_ = module;
    if (!module->extends) block_ = blocks_++;
    module->build(settings_, *this);
  }
  module_ = holder;
  block_ = kNoLayer;
}

size_t ModelBuilder::index(std::string_view name) const {
  const auto found = std::ranges::find(parameters_, name, &Parameter::name);
  if (found == parameters_.end()) fail("internal error: no module has declared {}", name);
  return static_cast<size_t>(found - parameters_.begin());
}

}  // namespace reloom
