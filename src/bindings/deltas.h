#pragma once

#include <nanobind/nanobind.h>

namespace reloom::python {

void bind_deltas(nanobind::module_& module);

}  // namespace reloom::python
