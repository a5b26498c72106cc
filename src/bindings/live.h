#pragma once

#include <nanobind/nanobind.h>

namespace reloom::python {

// What reloom.distributed and from_megatron_ranks are built on.
void bind_live(nanobind::module_& module);

}  // namespace reloom::python
