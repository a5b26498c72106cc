#pragma once

#include <nanobind/nanobind.h>

#include "open/shards.h"

namespace reloom::python {

// What Python asks about a model, so that it need not know a family, a name or a setting.
void bind_facts(nanobind::module_& module, nanobind::class_<ModelDescription>& model);

}  // namespace reloom::python
