#include "live/retracing.h"

#include <algorithm>
#include <set>

#include "models/carried.h"

namespace reloom {
namespace {

const Dims& declared_shape(const StoredTensor& tensor) {
  return tensor.declared ? *tensor.declared : tensor.shape;
}

// Traces count a tensor's elements in the order that they are stored.
void require_whole_parameter(const Model& model, const StoredTensor& tensor) {
  const bool is_whole = tensor.pieces.size() == 1 && !tensor.pieces.front().transposed() &&
                        model[tensor.pieces.front().parameter].shape == declared_shape(tensor);
  if (!is_whole) fail("tensor {} is not stored as one parameter", tensor.name);
}

std::shared_ptr<const Source> retraced_source(const Source& source,
                                              const std::shared_ptr<const Model>& model,
                                              std::span<const Traces> traces) {
  const std::vector<Dims> sizes = parameter_sizes(*model);
  std::vector<Dims> shapes;
  for (const StoredTensor& tensor : source.layout()) shapes.push_back(tensor.shape);
  Layout layout;
  Container container;
  for (const Traces& parameters : traces) {
    const std::vector<Trace> tensors = traces_of_tensors(*model, parameters, shapes);
    const bool replica = &parameters != &traces.front();
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (tensors[index].runs().empty()) continue;
      StoredTensor& tensor = layout.emplace_back(source.layout()[index]);
      tensor.pieces =
          in_context("tensor " + tensor.name, [&] { return tensors[index].pieces(sizes); });
      tensor.replica = replica;
    }
    for (const auto& [parameter, index] : empty_parameters(*model, parameters)) {
      layout.emplace_back(source.layout().at(index)).pieces.front().parameter = parameter;
    }
  }
  for (const StoredTensor& tensor : layout) {
    for (const std::string& key : tensor.keys()) {
      const auto found = source.container().find(key);
      if (found != source.container().end()) container.insert(*found);
    }
  }
  // What the checkpoint lacks is a flaw here too, for a check to name or a load to refuse.
  return std::make_shared<Source>(model, std::move(layout), std::move(container), true);
}

}  // namespace

ModelDescription traced_model(ModelDescription description, const Traces& saved,
                              std::span<const size_t> exact) {
  std::vector<CarriedTensor> tensors;
  for (const auto& [name, trace] : saved) tensors.push_back({name, trace.shape()});
  const auto model = carried_model(*description.checkpoint.config, std::move(tensors));
  const std::set<size_t> wide(exact.begin(), exact.end());
  std::vector<Parameter> parameters = model->parameters();
  for (Parameter& parameter : parameters) {
    parameter.keep_f32 |=
        std::ranges::any_of(saved.at(parameter.name).runs(),
                            [&](const auto& run) { return wide.contains(run.source); });
  }
  description.model =
      std::make_shared<const Model>(model->model_type(), model->settings(), std::move(parameters));
  return description;
}

std::vector<std::pair<std::string, Dims>> carried_shapes(const Checkpoint& checkpoint) {
  const Model& model = checkpoint.model();
  if (!model.is_carried()) {
    fail("the live model is carried, and this {} checkpoint is not; open it with carry=True",
         model.model_type());
  }
  std::vector<std::pair<std::string, Dims>> shapes;
  for (const StoredTensor& tensor : checkpoint.source->layout()) {
    require_whole_parameter(model, tensor);
    const Parameter& parameter = model[tensor.pieces.front().parameter];
    shapes.emplace_back(tensor.replica ? tensor.name : parameter.name, parameter.shape);
  }
  return shapes;
}

Checkpoint retraced(Checkpoint checkpoint, const std::shared_ptr<const Model>& model,
                    std::span<const Traces> traces) {
  checkpoint.unmerged = nullptr;
  checkpoint.source = retraced_source(*checkpoint.source, model, traces);
  return checkpoint;
}

}  // namespace reloom
