#include "bindings/delivery.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <numeric>

#include "adapters/survival.h"
#include "api/state.h"
#include "bindings/arrays.h"
#include "live/delivery_boxes.h"
#include "live/delivery_packer.h"
#include "source/replicas.h"

namespace reloom::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): literals go unseen.
using Release = nb::call_guard<nb::gil_scoped_release>;

// Each is a copy, with what Python would otherwise ask the plan for.
struct ListedJob : Job {
  std::string name;
  std::string dtype;
  int64_t count = 0;
  bool padded = false;
  std::vector<Parcel> parcels{};
};

struct ListedBundle : Bundle {
  std::vector<size_t> classes;
  std::vector<size_t> chain;
  std::vector<Parcel> listed_parcels{};
};

Shape listed(const Dims& dims) { return {dims.begin(), dims.end()}; }

ListedJob listed(const DeliveryPlan& plan, const Job& job) {
  const Delivery& delivery = plan.delivery();
  const OutputTensor& first =
      delivery.arrangement().tensors()[delivery.weights()[job.weight].first];
  const OutputTensor* values = plan.gathered(job);
  ListedJob result{job, first.stored->name,
                   std::string(name_of(values != nullptr ? values->dtype : first.dtype))};
  if (values != nullptr) {
    result.count = volume(job.box.shape);
    result.padded =
        std::ranges::count(first.stored->pieces, Piece::kPadding, &Piece::parameter) > 0;
  }
  while (result.parcels.size() < job.parcel_count) {
    result.parcels.push_back(plan.parcel(job.first_parcel + result.parcels.size()));
  }
  return result;
}

template <typename Test>
std::vector<ListedJob> jobs_where(const DeliveryPlan& plan, size_t step, const Test& test) {
  const Range numbers = plan.steps().at(step).jobs;
  std::vector<ListedJob> jobs;
  for (int64_t number = numbers.begin; number < numbers.end(); ++number) {
    const Job& job = plan.jobs()[static_cast<size_t>(number)];
    if (job.parcel_count > 0 && test(job)) jobs.push_back(listed(plan, job));
  }
  return jobs;
}

std::vector<ListedBundle> bundles_of(const DeliveryPlan& plan, size_t step,
                                     std::optional<int> rank) {
  const Range numbers = plan.steps().at(step).bundles;
  std::vector<ListedBundle> bundles;
  for (int64_t number = numbers.begin; number < numbers.end(); ++number) {
    const Bundle& bundle = plan.bundles()[static_cast<size_t>(number)];
    if (rank && bundle.sender != *rank) continue;
    bundles.push_back({bundle, plan.classes(bundle), plan.chain(bundle)});
    for (const size_t parcel : bundle.parcels) {
      bundles.back().listed_parcels.push_back(plan.parcel(parcel));
    }
  }
  return bundles;
}

std::vector<std::tuple<size_t, std::string, Message>> peak_supplies(const DeliveryPlan& plan,
                                                                    int rank) {
  std::vector<std::tuple<size_t, std::string, Message>> found;
  for (const Job& job : plan.jobs()) {
    const std::optional<size_t> peak = plan.peak_of(job);
    if (!peak || (job.rank != rank && !job.shared)) continue;
    for (Supply& supply : plan.supplies(job)) {
      if (supply.rank != rank) continue;
      found.emplace_back(*peak, name_of(plan.gathered(job)->dtype), std::move(supply.message));
    }
  }
  return found;
}

std::shared_ptr<Delivery> checkpoint_delivery(const Weights& weights, const Target& target,
                                              const Resources& resources) {
  std::shared_ptr<Delivery> delivery;
  run_released(resources, [&](const RunOptions& run) {
    public_call([&] {
      const Checkpoint& checkpoint = WeightsAccess::checkpoint(weights);
      delivery = std::make_shared<Delivery>(checkpoint, target, WeightsAccess::release(target));
      Runner runner(run);
      if (!names_rounding(target)) {
        check_survival(checkpoint, target, delivery->arrangement().tensors(), runner);
      }
      CheckedReader reader(delivery->source());
      check_replicas(reader, runner);
    });
  });
  return delivery;
}

void bind_served(nb::module_& module) {
  nb::class_<Delivery>(module, "Delivery")
      .def(nb::init<const std::shared_ptr<const Exchange>&>(), "exchange"_a)
      .def_static("of_checkpoint", checkpoint_delivery, "weights"_a, "target"_a, "resources"_a)
      .def("tensors",
           [](const Delivery& self) {
             std::vector<Header> headers;
             for (const auto& [name, dtype, shape] : self.tensors()) {
               headers.emplace_back(name, name_of(dtype), listed(shape));
             }
             return headers;
           })
      .def("layers",
           [](const Delivery& self) {
             std::vector<std::vector<size_t>> layers;
             while (layers.size() < self.layers().size()) {
               layers.push_back(self.tensors_of(layers.size()));
             }
             return layers;
           })
      .def("planes",
           [](const Delivery& self) {
             std::vector<std::vector<size_t>> all;
             for (const ServedWeight& weight : self.weights()) {
               std::vector<size_t>& planes = all.emplace_back(weight.count);
               std::iota(planes.begin(), planes.end(), weight.first);
             }
             return all;
           })
      .def("unbounded", &Delivery::unbounded)
      .def("notes", [](const Delivery& self) { return self.arrangement().notes(); });
}

void bind_plan_parts(nb::module_& module) {
  nb::class_<Parcel>(module, "Parcel")
      .def_ro("number", &Parcel::number)
      .def_ro("tensor", &Parcel::tensor)
      .def_prop_ro("origin", [](const Parcel& self) { return listed(self.box.origin); })
      .def_prop_ro("shape", [](const Parcel& self) { return listed(self.box.shape); })
      .def_ro("bytes", &Parcel::bytes)
      .def_ro("bundle", &Parcel::bundle)
      .def_ro("offset", &Parcel::offset);
  nb::class_<ListedJob>(module, "Job")
      .def_ro("number", &ListedJob::number)
      .def_ro("rank", &ListedJob::rank)
      .def_ro("step", &ListedJob::step)
      .def_ro("batch", &ListedJob::batch)
      .def_ro("name", &ListedJob::name)
      .def_ro("dtype", &ListedJob::dtype)
      .def_ro("count", &ListedJob::count)
      .def_ro("padded", &ListedJob::padded)
      .def_ro("parcels", &ListedJob::parcels, nb::rv_policy::copy);
  nb::class_<ListedBundle>(module, "Bundle")
      .def_ro("number", &ListedBundle::number)
      .def_ro("step", &ListedBundle::step)
      .def_ro("batch", &ListedBundle::batch)
      .def_ro("sender", &ListedBundle::sender)
      .def_ro("classes", &ListedBundle::classes)
      .def_ro("chain", &ListedBundle::chain)
      .def_ro("bytes", &ListedBundle::bytes)
      .def_ro("parcels", &ListedBundle::listed_parcels, nb::rv_policy::copy);
}

void bind_delivery_plan(nb::module_& module) {
  using Plan = DeliveryPlan;
  nb::class_<Plan>(module, "DeliveryPlan")
      .def(nb::init<std::shared_ptr<const Delivery>, std::vector<std::vector<int>>,
                    const std::vector<std::string>&, std::vector<size_t>, int64_t>(),
           "delivery"_a, "holders"_a, "shares"_a, "workers"_a, "bucket_size"_a, Release())
      .def_prop_ro("steps", [](const Plan& self) { return self.steps().size(); })
      .def_prop_ro("peak_count", [](const Plan& self) { return self.delivery().peak_count(); })
      .def(
          "tensors", [](const Plan& self, size_t step) { return self.steps().at(step).tensors; },
          "step"_a)
      .def("unheld", [](const Plan& self) { return self.shares().unheld(); })
      .def(
          "jobs",
          [](const Plan& self, size_t step, int rank) {
            return jobs_where(self, step, [&](const Job& job) { return job.rank == rank; });
          },
          "step"_a, "rank"_a)
      .def(
          "shared_jobs",
          [](const Plan& self, size_t step) {
            return jobs_where(self, step, [](const Job& job) { return job.shared; });
          },
          "step"_a)
      .def(
          "supplies",
          [](const Plan& self, size_t job) {
            std::vector<std::pair<int, Message>> supplies;
            for (auto& [rank, message] : self.supplies(self.jobs().at(job))) {
              supplies.emplace_back(rank, std::move(message));
            }
            return supplies;
          },
          "job"_a)
      .def("peak_supplies", peak_supplies, "rank"_a)
      .def("bundles", bundles_of, "step"_a, "rank"_a = nb::none())
      .def(
          "digests",
          [](const Plan& self, size_t number, const InBytes& data) {
            const Parcel parcel = self.parcel(number);
            const std::vector<size_t>& classes = self.classes(self.bundles()[parcel.bundle]);
            std::vector<std::pair<size_t, std::uint64_t>> digests;
            for (const std::uint64_t digest : self.digests(parcel, bytes_of(data))) {
              digests.emplace_back(classes[digests.size()], digest);
            }
            return digests;
          },
          "parcel"_a, "data"_a, Release());
}

void bind_packer(nb::module_& module) {
  nb::class_<Packer>(module, "Packer")
      .def(nb::init<std::shared_ptr<const DeliveryPlan>, const std::vector<float>&>(), "plan"_a,
           "peaks"_a)
      .def(
          "pack",
          [](Packer& self, size_t job, const std::optional<InBytes>& values,
             const std::vector<OutBytes>& outs) {
            std::vector<std::span<std::byte>> parcels(outs.size());
            std::ranges::transform(outs, parcels.begin(), bytes_of<OutBytes>);
            const nb::gil_scoped_release released;
            public_call([&] {
              self.pack(self.plan().jobs().at(job),
                        values ? bytes_of(*values) : std::span<std::byte>(), parcels);
            });
          },
          "job"_a, "values"_a.none(), "outs"_a.noconvert())
      .def(
          "finish", [](Packer& self) { public_call([&] { self.finish(); }); }, Release());
}

}  // namespace

void bind_delivery(nb::module_& module) {
  bind_served(module);
  bind_plan_parts(module);
  bind_delivery_plan(module);
  bind_packer(module);
  module.def(
      "digest_box",
      [](const InBytes& data, const std::string& dtype, const Shape& tensor_shape,
         const Shape& origin, const Shape& shape) {
        const DType own = dtype_named(dtype);
        return digest_box(bytes_of(data), own, own, {Dims(origin), Dims(shape)},
                          Dims(tensor_shape));
      },
      "data"_a, "dtype"_a, "tensor_shape"_a, "origin"_a, "shape"_a, Release());
}

}  // namespace reloom::python
