#include "layouts/traced.h"

#include "layouts/carried.h"

namespace reloom {
namespace {

Trace local_part(Trace trace, const HeldTensor& held) {
  for (size_t axis = 0; axis < held.runs.size(); ++axis) {
    std::vector<Trace> parts;
    for (const Range& run : held.runs[axis]) parts.push_back(trace.narrowed(axis, run));
    trace = parts.empty() ? trace.narrowed(axis, {0, 0}) : Trace::concatenated(parts, axis);
  }
  return trace;
}

// A piece has three axes, so it takes fewest where the tensor is folded as its parameters are.
Trace best_folded(const Trace& trace, std::span<const Dims> sizes) {
  Trace best = trace.shape().empty() ? trace.reshaped({1}) : trace;
  int64_t fewest = best.count_pieces(sizes);
  for (size_t kept = trace.shape().size(); kept-- > 2 && fewest > 1;) {
    Dims shape(std::span(trace.shape().begin(), kept - 1));
    shape.push_back(volume(trace.shape()) / volume(shape));
    Trace folded = trace.reshaped(shape);
    if (const int64_t count = folded.count_pieces(sizes); count < fewest) {
      fewest = count;
      best = std::move(folded);
    }
  }
  return best;
}

}  // namespace

std::vector<Trace> traces_of_tensors(const Model& model, const Traces& parameters,
                                     std::span<const Dims> shapes) {
  std::vector<Trace> traces(model.parameters().size(), Trace({}, std::vector<Trace::Run>()));
  for (const auto& [name, trace] : parameters) {
    const std::optional<size_t> index = model.find(name);
    if (!index || model[*index].shape != trace.shape()) {
      fail("the model saves no tensor {} of shape {}", name, to_string(trace.shape()));
    }
    traces[*index] = trace;
  }
  return inverted(traces, shapes);
}

std::map<size_t, size_t> empty_parameters(const Model& model, const Traces& parameters) {
  std::map<size_t, size_t> tensors;
  for (const auto& [name, trace] : parameters) {
    if (volume(trace.shape()) > 0) continue;
    const std::optional<size_t> source = trace.whole_source();
    if (!source) fail("{} is saved empty, and no tensor tells its dtype", name);
    tensors[model.index(name)] = *source;
  }
  return tensors;
}

std::vector<Dims> parameter_sizes(const Model& model) {
  std::vector<Dims> sizes;
  sizes.reserve(model.parameters().size());
  for (const Parameter& parameter : model.parameters()) sizes.emplace_back(parameter.size);
  return sizes;
}

TracedModule::TracedModule(const Model& model, const Traces& saved,
                           std::span<const std::pair<std::string, Dims>> tensors)
    : sizes_(parameter_sizes(model)) {
  std::vector<Dims> shapes;
  for (const auto& [name, shape] : tensors) shapes.push_back(shape);
  for (size_t index = 0; Trace & trace : traces_of_tensors(model, saved, shapes))
    tensors_.emplace(tensors[index++].first, std::move(trace));
  for (const auto& [parameter, tensor] : empty_parameters(model, saved))
    empty_tensors_[tensors[tensor].first] = carried_tensor(model, parameter, "");
}

Shard TracedModule::shard(const HeldTensors& held) const {
  Shard shard;
  for (const auto& entry : held) {
    const std::string& name = entry.first;
    const HeldTensor& tensor = entry.second;
    const auto found = tensors_.find(unwrapped_name(name));
    if (found == tensors_.end()) continue;
    const Trace& whole = found->second;
    if (tensor.shape != whole.shape()) {
      fail("tensor {} has shape {}, but the config implies {}", name, to_string(tensor.shape),
           to_string(whole.shape()));
    }
    in_context("tensor " + name, [&] {
      const Trace part = local_part(whole, tensor);
      if (const auto empty = empty_tensors_.find(found->first); empty != empty_tensors_.end()) {
        StoredTensor& stored = shard.layout.emplace_back(empty->second);
        stored.name = name;
        stored.declared.reset();
      } else if (volume(part.shape()) > 0) {
        const Trace folded = best_folded(part, sizes_);
        shard.layout.push_back(
            {.name = name, .shape = folded.shape(), .pieces = folded.pieces(sizes_)});
      }
      shard.dtypes.resize(shard.layout.size(), tensor.dtype);
    });
  }
  return shard;
}

}  // namespace reloom
