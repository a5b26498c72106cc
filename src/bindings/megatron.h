#pragma once

#include <nanobind/nanobind.h>

namespace reloom::python {

void bind_megatron(nanobind::module_& module);

}  // namespace reloom::python
