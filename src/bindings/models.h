#pragma once

#include <nanobind/nanobind.h>

namespace reloom::python {

// What the torch glue needs to build a model, to run its packed experts and to check its logits.
void bind_models(nanobind::module_& module);

}  // namespace reloom::python
