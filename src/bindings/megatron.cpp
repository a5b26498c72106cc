#include "bindings/megatron.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "api/state.h"
#include "open/megatron_keys.h"
#include "open/shards.h"

namespace reloom::python {

void bind_megatron(nanobind::module_& module) {
  using nanobind::literals::operator""_a;  // NOLINT(misc-unused-using-decls): literals go unseen.
  module.def(
      "with_held_mtp",
      [](const ModelDescription& model, const std::vector<std::string>& names) {
        return with_held_mtp(model, names);
      },
      "model"_a, "names"_a);
  module.def(
      "check_megatron_keys",
      [](const fs::path& path, const ModelDescription& model, bool per_layer, bool engine) {
        public_call([&] { check_megatron_keys(path, *model.model, {per_layer, engine}); });
      },
      "path"_a, "model"_a, "per_layer"_a, "transformer_engine"_a);
}

}  // namespace reloom::python
