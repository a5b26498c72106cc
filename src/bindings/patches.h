#pragma once

#include <nanobind/nanobind.h>

namespace reloom::python {

void bind_patches(nanobind::module_& module);

}  // namespace reloom::python
