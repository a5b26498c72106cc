#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/arrays.h"
#include "layouts/module_shard.h"

namespace reloom::python {

// Name, dtype, the whole's shape, and for each axis the begin and size of each run that is held.
using Runs = std::vector<std::vector<std::pair<int64_t, int64_t>>>;
using PartHeader = std::tuple<std::string, std::string, Shape, Runs>;

HeldTensors held_tensors(const std::vector<PartHeader>& parts);

// What transformers' conversions do to tensors, and the layouts that follow from it.
void bind_traces(nanobind::module_& module);

}  // namespace reloom::python
