#pragma once

#include <nanobind/nanobind.h>

namespace reloom::python {

// What reloom.torch needs to build a model, and to run its packed experts.
void bind_models(nanobind::module_& module);

}  // namespace reloom::python
