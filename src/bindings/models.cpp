#include "bindings/models.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "adapters/survival.h"
#include "api/state.h"
#include "base/choice.h"
#include "bindings/arrays.h"
#include "checkpoint/companions.h"
#include "open/shards.h"
#include "runtime/expert_store.h"
#include "save/tensor_reader.h"
#include "verify/logits.h"

namespace reloom::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): literals go unseen.
using InFloats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using OutFloats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using Pair = std::pair<int64_t, int64_t>;

void run(const Resources& resources, const std::function<void(Runner&)>& action) {
  run_released(resources, [&](const RunOptions& options) {
    Runner runner(options);
    public_call([&] { action(runner); });
  });
}

ExpertStore::Matrices matrices_named(int layer, const std::string& name) {
  return {layer,
          choose<std::vector<std::string_view>>("projection", name,
                                                {{"gate", {"experts.gate"}},
                                                 {"up", {"experts.up"}},
                                                 {"down", {"experts.down"}},
                                                 {"gate_up", {"experts.gate", "experts.up"}}})};
}

void apply(ExpertStore& store, int layer, const std::string& name, const std::vector<Pair>& counts,
           bool transposed, const InFloats& in, const OutFloats& out, const Resources& resources) {
  std::vector<ExpertStore::Visits> visits;
  visits.reserve(counts.size());
  for (const auto& [expert, count] : counts) visits.push_back({expert, count});
  const auto product = transposed ? &ExpertStore::apply_transposed : &ExpertStore::apply;
  run(resources, [&](Runner& runner) {
    (store.*product)(matrices_named(layer, name), visits, {in.data(), in.size()},
                     {out.data(), out.size()}, runner);
  });
}

void decode(ExpertStore& store, int layer, const std::string& name, const Shape& experts, Pair rows,
            Pair columns, bool interleaved, bool transposed, const std::string& dtype,
            const OutBytes& out, const Resources& resources) {
  run(resources, [&](Runner& runner) {
    store.decode(matrices_named(layer, name), experts, {rows.first, rows.second},
                 {columns.first, columns.second}, {interleaved, transposed}, dtype_named(dtype),
                 bytes_of(out), runner);
  });
}

void bind_store(nb::module_& module) {
  nb::class_<ExpertStore>(module, "ExpertStore")
      .def(
          "__init__",
          [](ExpertStore* self, const Weights& weights) {
            new (self) ExpertStore(*WeightsAccess::checkpoint(weights).source);
          },
          "weights"_a)
      .def(
          "size",
          [](const ExpertStore& self, int layer, const std::string& name) {
            return self.size(matrices_named(layer, name));
          },
          "layer"_a, "name"_a)
      .def("apply", apply, "layer"_a, "name"_a, "counts"_a, "transposed"_a, "vectors"_a.noconvert(),
           "out"_a.noconvert(), "resources"_a)
      .def("decode", decode, "layer"_a, "name"_a, "experts"_a, "rows"_a, "columns"_a,
           "interleaved"_a, "transposed"_a, "dtype"_a, "out"_a.noconvert(), "resources"_a);
}

void bind_reader(nb::module_& module) {
  nb::class_<TensorReader>(module, "TensorReader")
      .def(
          "__init__",
          [](TensorReader* self, const Weights& weights, const Target& target) {
            new (self) TensorReader(WeightsAccess::checkpoint(weights), target);
          },
          "weights"_a, "target"_a)
      .def("names",
           [](const TensorReader& self) {
             std::vector<std::string> names;
             while (names.size() < self.size()) names.push_back(self.info(names.size()).name);
             return names;
           })
      .def(
          "read",
          [](TensorReader& self, size_t index, const Resources& resources) {
            Tensor tensor;
            run(resources, [&](Runner& runner) { tensor = self.read(index, runner); });
            return parts_of(tensor);
          },
          "index"_a, "resources"_a);
}

// With the share of the given routing's choices that the checkpoint would not have made.
std::pair<LogitsReport, double> compare_live(const Weights& weights, int64_t sequences,
                                             const Shape& ids, const InFloats& logits, bool rounded,
                                             const std::optional<std::map<int, Shape>>& experts,
                                             const Resources& resources) {
  CheckedReader reader(*WeightsAccess::checkpoint(weights).source);
  Routing routing{experts.value_or(std::map<int, Shape>())};
  LogitsReport report;
  run(resources, [&](Runner& runner) {
    report = compare_with_live(reader, {sequences, ids}, {logits.data(), logits.size()}, rounded,
                               experts ? &routing : nullptr, runner);
  });
  return {report, static_cast<double>(routing.departures) /
                      static_cast<double>(std::max<int64_t>(routing.choices, 1))};
}

std::optional<double> survival(const Weights& weights, const Target& target,
                               const Resources& resources) {
  const Checkpoint& checkpoint = WeightsAccess::checkpoint(weights);
  std::optional<double> share;
  if (!checkpoint.unmerged) return share;
  run(resources, [&](Runner& runner) {
    const Arrangement arrangement(checkpoint, target, WeightsAccess::release(target));
    share = estimate_survival(checkpoint, roundings_of(checkpoint.model(), arrangement.tensors()),
                              runner);
  });
  return share;
}

void require_update_in(const Weights& weights, const std::string& dtype, bool packed_experts,
                       const std::string& remedy, const Resources& resources) {
  const Checkpoint& checkpoint = WeightsAccess::checkpoint(weights);
  Roundings roundings;
  for (const Parameter& parameter : checkpoint.model().parameters()) {
    const bool exact = parameter.keep_f32 || (packed_experts && parameter.is_expert_matrix());
    roundings.emplace_back(Format{exact ? DType::kF32 : dtype_named(dtype)});
  }
  run(resources, [&](Runner& runner) { require_survival(checkpoint, roundings, remedy, runner); });
}

std::map<std::string, nb::bytes> companions(const Weights& weights) {
  std::map<std::string, nb::bytes> files;
  for (const auto& [name, blob] : WeightsAccess::checkpoint(weights).companions) {
    if (!is_companion(name)) continue;
    const std::string content = blob->read_string(0, blob->size());
    files.emplace(name, nb::bytes(content.data(), content.size()));
  }
  return files;
}

}  // namespace

void bind_models(nb::module_& module) {
  bind_store(module);
  bind_reader(module);
  module.def("compare_live", compare_live, "weights"_a, "sequences"_a, "ids"_a,
             "logits"_a.noconvert(), "rounded"_a, "experts"_a.none(), "resources"_a);
  module.def(
      "default_tokens",
      [](const ModelDescription& model) { return default_tokens(*model.model).ids; }, "model"_a);
  module.def(
      "unwrapped_name", [](const std::string& name) { return unwrapped_name(name); }, "name"_a);
  module.def("survival", survival, "weights"_a, "target"_a, "resources"_a);
  module.def("require_update_in", require_update_in, "weights"_a, "dtype"_a, "packed_experts"_a,
             "remedy"_a, "resources"_a);
  module.def("companions", companions, "weights"_a);
  module.def(
      "main_dtype",
      [](const Weights& weights) {
        return std::string(name_of(main_dtype(*WeightsAccess::checkpoint(weights).source)));
      },
      "weights"_a);
}

}  // namespace reloom::python
