#include "bindings/patches.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/text.h"
#include "bindings/calls.h"
#include "reloom/patch.h"

namespace reloom::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): literals go unseen.

PatchReport run_diff(const Weights& before, const Weights& after,
                     const std::filesystem::path& patch, const std::string& form,
                     const Weights* like, bool dry_run, bool overwrite, bool fsync,
                     const Resources& resources) {
  const DiffOptions options{form, like == nullptr ? nullptr : std::make_shared<Weights>(*like),
                            dry_run, overwrite, fsync};
  PatchReport report;
  run_released(resources,
               [&](const RunOptions& run) { report = diff(before, after, patch, options, run); });
  for (std::string& note : report.notes) note = printable(note);
  return report;
}

}  // namespace

void bind_patches(nb::module_& module) {
  nb::class_<PatchReport>(module, "PatchReport")
      .def_ro("path", &PatchReport::path)
      .def_ro("bytes", &PatchReport::bytes)
      .def_ro("values", &PatchReport::values)
      .def_ro("changed", &PatchReport::changed)
      .def_ro("before", &PatchReport::before)
      .def_ro("after", &PatchReport::after)
      .def_ro("notes", &PatchReport::notes);
  module.def("diff", run_diff, "before"_a, "after"_a, "patch"_a, "form"_a, "like"_a.none(),
             "dry_run"_a, "overwrite"_a, "fsync"_a, "resources"_a);
}

}  // namespace reloom::python
