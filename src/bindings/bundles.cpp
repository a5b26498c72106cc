#include "bindings/bundles.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/arrays.h"
#include "live/bundles.h"

namespace reloom::python {
namespace {

// A tensor's number, a box's origin and shape, and its bytes.
using HeldBox = std::tuple<std::uint32_t, Shape, Shape, OutBytes>;
using FreshBox = std::tuple<std::uint32_t, Shape, Shape, InBytes, std::optional<InBytes>>;

template <typename Tuple>
BoxBytes box_bytes(const Tuple& given) {
  return {.tensor = std::get<0>(given),
          .box = {.origin = Dims(std::get<1>(given)), .shape = Dims(std::get<2>(given))},
          .bytes = bytes_of(std::get<3>(given))};
}

std::tuple<Bytes, int64_t, int64_t> pack(const std::vector<FreshBox>& given) {
  std::vector<OutgoingParcel> parcels;
  parcels.reserve(given.size());
  for (const FreshBox& each : given) {
    const auto& before = std::get<4>(each);
    parcels.push_back(
        {.fresh = box_bytes(each), .before = before ? bytes_of(*before) : std::span<std::byte>()});
  }
  const PackedBundle bundle = [&] {
    const nb::gil_scoped_release released;
    return pack_bundle(parcels);
  }();
  return {share_bytes(bundle.data, static_cast<size_t>(bundle.size)), bundle.compared,
          bundle.changed};
}

// Keeps the boxes' memory alive.
class OwningAssembly {
 public:
  OwningAssembly(std::vector<HeldBox> boxes, bool hold_old_values)
      : boxes_(std::move(boxes)), assembly_(borrowed(boxes_), hold_old_values) {}

  void take(const InBytes& bundle) {
    const nb::gil_scoped_release released;
    assembly_.take(bytes_of(bundle));
  }
  [[nodiscard]] bool complete() const { return assembly_.complete(); }

 private:
  static std::vector<BoxBytes> borrowed(const std::vector<HeldBox>& boxes) {
    std::vector<BoxBytes> all;
    all.reserve(boxes.size());
    for (const HeldBox& box : boxes) all.push_back(box_bytes(box));
    return all;
  }

  std::vector<HeldBox> boxes_;
  Assembly assembly_;
};

}  // namespace

void bind_bundles(nb::module_& module) {
  using nanobind::literals::operator""_a;  // NOLINT(misc-unused-using-decls): literals go unseen.
  module.def("pack_bundle", &pack, "parcels"_a);
  nb::class_<OwningAssembly>(module, "Assembly")
      .def(nb::init<std::vector<HeldBox>, bool>(), "boxes"_a, "hold_old_values"_a)
      .def("take", &OwningAssembly::take, "bundle"_a)
      .def_prop_ro("complete", &OwningAssembly::complete);
}

}  // namespace reloom::python
