#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "layouts/module_shard.h"
#include "tensor/trace.h"

// Layouts of a carried model that no table gives: they are learned by tracing a conversion.
namespace reloom {

// Some parameters by name, each made of numbered tensors.
using Traces = std::map<std::string, Trace, std::less<>>;

// For each of those tensors, whose shapes are given, where it has the model's parameters.
std::vector<Trace> traces_of_tensors(const Model& model, const Traces& parameters,
                                     std::span<const Dims> shapes);

// The tensor that each empty parameter is. It has no values to trace, but it has a dtype.
std::map<size_t, size_t> empty_parameters(const Model& model, const Traces& parameters);

// Each parameter's three axes, for Trace::pieces.
std::vector<Dims> parameter_sizes(const Model& model);

// The tensors of a module, which its class renames, fuses or turns when it saves them.
class TracedModule {
 public:
  // `tensors` has the unwrapped name and the shape of each tensor that `saved` is made of.
  TracedModule(const Model& model, const Traces& saved,
               std::span<const std::pair<std::string, Dims>> tensors);

  // It leaves out empty parts, and tensors that are not saved.
  [[nodiscard]] Shard shard(const HeldTensors& held) const;

 private:
  std::vector<Dims> sizes_;
  Traces tensors_;
  std::map<std::string, StoredTensor> empty_tensors_;
};

}  // namespace reloom
