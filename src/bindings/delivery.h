#pragma once

#include <nanobind/nanobind.h>

namespace reloom::python {

// What sends each rank's values straight to an engine's workers.
void bind_delivery(nanobind::module_& module);

}  // namespace reloom::python
