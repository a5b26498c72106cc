#include "bindings/traces.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "api/state.h"
#include "live/retracing.h"

namespace reloom::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): literals go unseen.

void bind_trace(nb::module_& module) {
  nb::class_<Trace>(module, "Trace")
      .def(
          "__init__",
          [](Trace* self, size_t source, const Shape& shape) {
            new (self) Trace(source, Dims(shape));
          },
          "source"_a, "shape"_a)
      .def_static(
          "concatenated",
          [](const std::vector<Trace>& parts, size_t axis) {
            return Trace::concatenated(parts, axis);
          },
          "parts"_a, "axis"_a)
      .def_prop_ro(
          "shape",
          [](const Trace& self) { return Shape(self.shape().begin(), self.shape().end()); })
      .def(
          "reshaped",
          [](const Trace& self, const Shape& shape) { return self.reshaped(Dims(shape)); },
          "shape"_a)
      .def(
          "permuted",
          [](const Trace& self, const Shape& order) { return self.permuted(Dims(order)); },
          "order"_a)
      .def(
          "narrowed",
          [](const Trace& self, size_t axis, int64_t begin, int64_t size) {
            return self.narrowed(axis, {begin, size});
          },
          "axis"_a, "begin"_a, "size"_a)
      .def("is_unmoved", &Trace::is_unmoved, "source"_a);
}

using NamedShapes = std::vector<std::pair<std::string, Shape>>;

void bind_traced_module(nb::module_& module) {
  nb::class_<TracedModule>(module, "TracedModule")
      .def(
          "__init__",
          [](TracedModule* self, const ModelDescription& model, const Traces& saved,
             const NamedShapes& shapes) {
            std::vector<std::pair<std::string, Dims>> tensors;
            for (const auto& [name, shape] : shapes) tensors.emplace_back(name, Dims(shape));
            new (self) TracedModule(*model.model, saved, tensors);
          },
          "model"_a, "saved"_a, "tensors"_a)
      .def(
          "shard",
          [](const TracedModule& self, const std::vector<PartHeader>& parts) {
            return std::make_shared<Shard>(self.shard(held_tensors(parts)));
          },
          "tensors"_a);
}

NamedShapes shapes_in(const Weights& weights) {
  NamedShapes shapes;
  for (const auto& [name, shape] : carried_shapes(WeightsAccess::checkpoint(weights)))
    shapes.emplace_back(name, Shape(shape.begin(), shape.end()));
  return shapes;
}

}  // namespace

HeldTensors held_tensors(const std::vector<PartHeader>& parts) {
  HeldTensors held;
  for (const PartHeader& part : parts) {
    in_context("tensor " + std::get<0>(part), [&] {
      const auto& [name, dtype, whole, axes] = part;
      HeldTensor& tensor = held[name] = {dtype_named(dtype), Dims(whole), {}};
      for (const auto& runs : axes) {
        tensor.runs.emplace_back();
        for (const auto& [begin, size] : runs) tensor.runs.back().push_back({begin, size});
      }
    });
  }
  return held;
}

void bind_traces(nb::module_& module) {
  bind_trace(module);
  bind_traced_module(module);
  module.def(
      "traced_model",
      [](const ModelDescription& model, const Traces& saved, const std::vector<size_t>& exact) {
        return traced_model(model, saved, exact);
      },
      "model"_a, "saved"_a, "exact"_a);
  module.def("carried_shapes", shapes_in, "weights"_a);
  module.def(
      "retraced",
      [](const Weights& weights, const ModelDescription& model, const std::vector<Traces>& traces) {
        return WeightsAccess::make(
            retraced(WeightsAccess::checkpoint(weights), model.model, traces));
      },
      "weights"_a, "model"_a, "traces"_a);
}

}  // namespace reloom::python
