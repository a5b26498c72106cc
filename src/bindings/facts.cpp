#include "bindings/facts.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "api/state.h"
#include "base/json.h"
#include "bindings/arrays.h"
#include "layouts/mtp.h"
#include "layouts/towers.h"
#include "live/facts.h"
#include "live/serving.h"
#include "models/config.h"
#include "models/family.h"
#include "models/modules/decoder.h"
#include "models/modules/latent_attention.h"
#include "models/modules/mlp.h"
#include "models/modules/moe.h"
#include "models/modules/score_head.h"

namespace reloom::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): literals go unseen.

void bind_settings(nb::class_<ModelDescription>& model) {
  using Self = const ModelDescription&;
  model.def_prop_ro("is_carried", [](Self self) { return self.model->is_carried(); })
      .def_prop_ro("is_tied", [](Self self) { return self.model->is_tied(); })
      .def_prop_ro(
          "score_head",
          [](Self self) {
            const Settings& settings = self.model->settings();
            return std::string(has_score_head(settings) ? score_head(settings).module() : "");
          })
      .def_prop_ro("is_clamped", [](Self self) { return self.model->settings()[kClamped]; })
      .def_prop_ro("layers", [](Self self) { return self.model->layers(); })
      .def_prop_ro("mtp_layers", [](Self self) { return self.model->layers(Tower::kMtp); })
      .def_prop_ro("can_have_mtp", [](Self self) { return can_have_mtp(self.model->settings()); })
      .def_prop_ro("is_multimodal", [](Self self) { return is_multimodal(self.model->settings()); })
      .def_prop_ro("vocabulary", [](Self self) { return self.model->settings()[kVocab]; })
      .def_prop_ro(
          "class_name",
          [](Self self) { return std::string(self.model->family("its class").class_name); })
      .def_prop_ro("has_known_experts", [](Self self) { return has_known_experts(*self.model); })
      .def_prop_ro("has_plain_layers", [](Self self) { return has_plain_layers(*self.model); })
      .def(
          "require_family",
          [](Self self, const std::string& purpose) { (void)self.model->family(purpose); },
          "purpose"_a)
      .def(
          "require_known_maths",
          [](Self self, const std::string& who, bool rope) {
            const Settings& settings = self.model->settings();
            require_known_maths(rope ? settings : without_foreign_rope(settings), who);
          },
          "who"_a, "rope"_a);
}

void bind_names(nb::class_<ModelDescription>& model) {
  using Self = const ModelDescription&;
  model
      .def(
          "has_hf_names",
          [](Self self, const std::vector<std::string>& names) {
            return has_hf_names(*self.model, names);
          },
          "names"_a)
      .def("router_modules", [](Self self) { return router_modules(*self.model); })
      .def("unbounded_parameters", [](Self self) { return unbounded_parameters(*self.model); })
      .def("mtp_tables", [](Self self) { return mtp_tables(*self.model); })
      .def(
          "further_mtp",
          [](Self self, const Weights& weights) {
            return further_mtp(*self.model, WeightsAccess::checkpoint(weights).model());
          },
          "weights"_a);
}

const Checkpoint* checkpoint_in(const Weights* weights) {
  return weights == nullptr ? nullptr : &WeightsAccess::checkpoint(*weights);
}

void bind_offer(nb::module_& module) {
  nb::class_<Offer>(module, "Offer")
      .def(
          "__init__",
          [](Offer* self, const ModelDescription& model) { new (self) Offer(model.model); },
          "model"_a)
      .def_static(
          "of_weights",
          [](const Weights& weights) { return Offer::of_checkpoint(*checkpoint_in(&weights)); },
          "weights"_a)
      .def_static(
          "of_folder",
          [](const Weights& weights, const fs::path& folder) {
            return public_call(
                [&] { return Offer::of_folder(WeightsAccess::checkpoint(weights), folder); });
          },
          "weights"_a, "folder"_a)
      .def_prop_ro("quantization", &Offer::quantization)
      .def_prop_ro("from_disk", &Offer::from_disk)
      .def_prop_ro("has_experts", &Offer::has_experts)
      .def_prop_ro("has_interleaved_experts", &Offer::has_interleaved_experts)
      .def_prop_ro("breaks_vllm_reload", &Offer::breaks_vllm_reload)
      .def("joined_tensors", &Offer::joined_tensors)
      .def_prop_ro("packs_experts", &Offer::packs_experts)
      .def_prop_ro("quant", &Offer::quant)
      .def_prop_ro("quant_except", &Offer::quant_except)
      .def(
          "to",
          [](const Offer& self, const std::string& config, const std::string& model_type,
             const std::string& method, const std::string& quant, const Weights* release,
             const Weights* launched) {
            return self.to(parse_json(config), {model_type, method, quant, checkpoint_in(release),
                                                checkpoint_in(launched)});
          },
          "config"_a, "model_type"_a = "", "method"_a = "", "quant"_a = "",
          "release"_a = nb::none(), "launched"_a = nb::none())
      .def("require_vllm_settings", &Offer::require_vllm_settings)
      .def("require_sglang_settings", &Offer::require_sglang_settings, "fused_fp8_attention"_a);
}

}  // namespace

void bind_facts(nb::module_& module, nb::class_<ModelDescription>& model) {
  bind_settings(model);
  bind_names(model);
  bind_offer(module);
  module.def(
      "model_in",
      [](const Weights& weights) { return describe_model(WeightsAccess::checkpoint(weights)); },
      "weights"_a);
  module.def(
      "has_family", [](const std::string& type) { return find_family(type) != nullptr; },
      "model_type"_a);
  module.def("latent_norm_epsilon", [] { return kLatentNormEps; });
  module.def(
      "torch_name",
      [](const std::string& dtype) { return std::string(info(dtype_named(dtype)).torch); },
      "dtype"_a);
}

}  // namespace reloom::python
