#include "bindings/deltas.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <optional>
#include <utility>

#include "bindings/arrays.h"
#include "codecs/deltas.h"

namespace reloom::python {
namespace {

std::optional<std::pair<std::int64_t, std::int64_t>> size_and_changed(
    const std::optional<FoundDelta>& found) {
  if (!found) return std::nullopt;
  return std::pair(found->size, found->changed);
}

}  // namespace

void bind_deltas(nanobind::module_& module) {
  using nanobind::literals::operator""_a;  // NOLINT(misc-unused-using-decls): literals go unseen.
  const nb::call_guard<nb::gil_scoped_release> released;
  // What is written to must not be converted, since the copy would get the result.
  module.def(
      "find_delta",
      [](const InBytes& before, const InBytes& after, std::int64_t width, const OutBytes& out) {
        return size_and_changed(
            find_delta(bytes_of(before), bytes_of(after), width, bytes_of(out)));
      },
      "before"_a.noconvert(), "after"_a.noconvert(), "width"_a, "out"_a.noconvert(), released,
      "The delta's size in `out` and the number of changed elements. None if it would not fit, or "
      "be no smaller than `after`.");
  module.def(
      "advance_snapshot",
      [](const OutBytes& snapshot, const InBytes& after, std::int64_t width, const OutBytes& out) {
        return size_and_changed(
            advance_snapshot(bytes_of(snapshot), bytes_of(after), width, bytes_of(out)));
      },
      "snapshot"_a.noconvert(), "after"_a.noconvert(), "width"_a, "out"_a.noconvert(), released,
      "As find_delta, and `snapshot` always ends equal to `after`.");
  module.def(
      "apply_delta",
      [](const InBytes& delta, std::int64_t width, const OutBytes& data) {
        return apply_delta(bytes_of(delta), width, bytes_of(data));
      },
      "delta"_a.noconvert(), "width"_a, "data"_a.noconvert(), released,
      "The number of changed elements. An error leaves `data` as it was.");
}

}  // namespace reloom::python
