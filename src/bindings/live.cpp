#include "bindings/live.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "api/state.h"
#include "base/buffer.h"
#include "base/json.h"
#include "bindings/arrays.h"
#include "bindings/delivery.h"
#include "bindings/facts.h"
#include "bindings/traces.h"
#include "kernels/magnitude.h"
#include "layouts/megatron/launch.h"
#include "layouts/megatron/layout.h"
#include "layouts/megatron/settings.h"
#include "layouts/megatron/shard.h"
#include "layouts/module_shard.h"
#include "live/shard_io.h"
#include "live/shared_save.h"
#include "models/comparing.h"
#include "models/config.h"
#include "models/launch.h"
#include "open/restoring_mtp.h"
#include "source/replicas.h"

namespace reloom::python {
namespace {

using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): literals go unseen.
using Release = nb::call_guard<nb::gil_scoped_release>;

using Shards = std::vector<std::pair<std::string, std::shared_ptr<const Shard>>>;

Header header_of(const std::string& name, DType dtype, const Dims& shape) {
  return {name, std::string(name_of(dtype)), {shape.begin(), shape.end()}};
}

std::vector<LabelledShard> labelled(const Shards& shards) {
  std::vector<LabelledShard> result;
  for (const auto& [label, shard] : shards) result.push_back({label, shard});
  return result;
}

// The folder of its config, where the weights that training started from may be.
Supplied start_of(const ModelDescription& model) {
  Supplied start;
  if (!model.checkpoint.inputs.empty())
    start.folder = model.checkpoint.inputs.front().parent_path();
  return start;
}

Weights join(const ModelDescription& model, const Shards& shards,
             const std::vector<std::vector<InBytes>>& data, const std::string& layout,
             const Weights* experts) {
  const auto chunk_of = [&](size_t shard, size_t tensor) {
    const auto array = std::make_shared<InBytes>(data.at(shard).at(tensor));
    const auto size = static_cast<int64_t>(array->size());
    return Chunk{{}, memory_blob(shards[shard].first, bytes_of(*array), array), 0, size};
  };
  Checkpoint checkpoint =
      join_shards(model, labelled(shards), chunk_of,
                  experts == nullptr ? nullptr : &WeightsAccess::checkpoint(*experts));
  checkpoint.layout = layout;
  if (layout == "megatron") share_vocabulary_with_mtp(checkpoint, {}, start_of(model));
  return WeightsAccess::make(std::move(checkpoint));
}

std::shared_ptr<Shard> shard_of_module(const ModelDescription& model,
                                       const std::vector<PartHeader>& parts, bool partial) {
  return std::make_shared<Shard>(module_shard(*model.model, held_tensors(parts), partial));
}

void bind_places(nb::module_& module) {
  using Pair = std::pair<int64_t, int64_t>;
  using Count = std::optional<int64_t>;
  nb::class_<MegatronPlace>(module, "MegatronPlace")
      .def(
          "__init__",
          [](MegatronPlace* self, Pair tp, Pair etp, Pair ep, const std::vector<int>& layers,
             bool first, bool last) {
            new (self) MegatronPlace{{tp.first, tp.second},
                                     {etp.first, etp.second},
                                     {ep.first, ep.second},
                                     layers,
                                     first,
                                     last};
          },
          "tp"_a, "etp"_a, "ep"_a, "layers"_a, "first"_a, "last"_a)
      .def_ro("layers", &MegatronPlace::layers);
  nb::class_<MegatronParallel>(module, "MegatronParallel")
      .def(nb::init<int64_t, int64_t, int64_t, Count, int64_t, Count, Count, bool, bool, Shape>(),
           "tp"_a, "pp"_a, "ep"_a, "etp"_a.none(), "vpp"_a, "first_stage_layers"_a.none(),
           "last_stage_layers"_a.none(), "embedding_is_a_layer"_a, "loss_is_a_layer"_a,
           "stage_layers"_a)
      .def(
          "places",
          [](const MegatronParallel& self, const ModelDescription& model, int64_t rank,
             int64_t world, std::vector<std::string> names) {
            for (std::string& name : names) name = unwrapped_name(name);
            const LayerKeys keys = held_layer_keys(*model.model, names);
            return megatron_places(self, megatron_layers(*model.model, keys), rank, world);
          },
          "model"_a, "rank"_a, "world"_a, "names"_a = nb::tuple());
}

void bind_companions(nb::class_<ModelDescription>& model) {
  model
      .def(
          "take_companions",
          [](ModelDescription& self, const Weights& weights) {
            self.set_companions(WeightsAccess::checkpoint(weights).companions);
          },
          "weights"_a)
      .def(
          "take_companions",
          [](ModelDescription& self, const ModelDescription& other) {
            self.set_companions(other.checkpoint.companions);
          },
          "model"_a)
      .def(
          "add_companion",
          [](ModelDescription& self, const std::string& name, const std::string& text) {
            Companions companions = self.checkpoint.companions;
            companions[name] = string_blob(name, text);
            self.set_companions(std::move(companions));
          },
          "name"_a, "text"_a);
}

void bind_model(nb::module_& module) {
  nb::class_<ModelDescription> model(module, "Model");
  bind_facts(module, model);
  model
      .def_static(
          "open",
          [](const fs::path& path, const Downloader& download, bool carry) {
            const OpenOptions options{.config = path, .download = wrap(download), .carry = carry};
            const nb::gil_scoped_release released;
            return public_call([&] { return describe_model(options); });
          },
          "path"_a, "download"_a, "carry"_a)
      .def_static(
          "parse",
          [](const std::string& text, bool carry) {
            return describe_model(parse_json(text), carry);
          },
          "text"_a, "carry"_a = false)
      .def("config",
           [](const ModelDescription& self) { return json_text(*self.checkpoint.config); })
      .def(
          "differences",
          [](const ModelDescription& self, const ModelDescription& other) {
            std::vector<std::array<std::string, 3>> found;
            for (const auto& [setting, ours, theirs] :
                 compare_settings(self.model->settings(), other.model->settings())) {
              found.push_back({setting, ours, theirs});
            }
            return found;
          },
          "other"_a)
      .def("parameter_names",
           [](const ModelDescription& self) {
             std::vector<std::string> names;
             for (const Parameter& parameter : self.model->parameters())
               names.push_back(parameter.name);
             return names;
           })
      .def(
          "check_megatron_settings",
          [](const ModelDescription& self, const std::string& text) {
            check_live_settings(parse_json(text), *self.checkpoint.config);
          },
          "text"_a)
      .def("megatron_fields",
           [](const ModelDescription& self) {
             return json_text(describe_launch(*self.model, {}).fields);
           })
      .def(
          "megatron_shapes",
          [](const ModelDescription& self, const MegatronPlace& place) {
            std::vector<std::pair<std::string, Shape>> shapes;
            for (const StoredTensor& tensor : default_megatron_shard_layout(*self.model, place)) {
              shapes.emplace_back(tensor.name, Shape(tensor.shape.begin(), tensor.shape.end()));
            }
            return shapes;
          },
          "place"_a)
      .def(
          "megatron_shard",
          [](const ModelDescription& self, const MegatronPlace& place,
             const std::vector<Header>& tensors, const std::map<std::string, int64_t>& trainer) {
            TensorHeaders headers;
            for (const auto& [name, dtype, shape] : tensors) {
              in_context("tensor " + name, [&, &name = name, &dtype = dtype, &shape = shape] {
                headers[name] = {dtype_named(dtype), Dims(shape)};
              });
            }
            const StatedSettings stated{"the trainer", trainer};
            return std::make_shared<Shard>(
                checked_megatron_shard(self, place, headers, {&stated, 1}));
          },
          "place"_a, "tensors"_a, "trainer"_a = nb::dict())
      .def("should_repeat_mtp_tables",
           [](const ModelDescription& self) {
             return should_share_vocabulary(self.model->settings(), {}, start_of(self));
           })
      .def(
          "parts",
          [](const ModelDescription& self, const Shard& shard, size_t tensor) {
            return parts_of(*self.model, shard.layout.at(tensor));
          },
          "shard"_a, "tensor"_a)
      .def("module_shard", shard_of_module, "tensors"_a, "partial"_a);
  bind_companions(model);
  model.def("join", join, "shards"_a, "data"_a, "layout"_a, "experts"_a.none() = nb::none());
}

void bind_plan_types(nb::module_& module) {
  nb::class_<Shard>(module, "Shard").def("tensors", [](const Shard& self) {
    std::vector<Header> headers;
    for (const StoredTensor& tensor : self.layout)
      headers.push_back(header_of(tensor.name, self.dtypes[headers.size()], tensor.shape));
    return headers;
  });
  nb::class_<Stride>(module, "Stride")
      .def_ro("source", &Stride::from)
      .def_ro("target", &Stride::to)
      .def_prop_ro("shape", [](const Stride& s) { return std::pair(s.lines, s.length); })
      .def_prop_ro("source_strides",
                   [](const Stride& s) { return std::pair(s.from_line, s.from_step); })
      .def_prop_ro("target_strides",
                   [](const Stride& s) { return std::pair(s.to_line, s.to_step); });
  nb::class_<Copy>(module, "Copy")
      .def(
          "out_of",
          [](const Copy& self, size_t tensor) {
            return Copy{tensor, self.stride, self.shift};
          },
          "tensor"_a)
      .def_ro("tensor", &Copy::tensor)
      .def_ro("stride", &Copy::stride)
      .def_ro("shift", &Copy::shift);
  nb::class_<Message>(module, "Message")
      .def_ro("shard", &Message::shard)
      .def_ro("count", &Message::count)
      .def_ro("direct", &Message::direct, nb::rv_policy::copy)
      .def_ro("pack", &Message::pack, nb::rv_policy::copy)
      .def_ro("as_stored", &Message::as_stored)
      .def_ro("offset", &Message::offset)
      .def_ro("unpack", &Message::unpack, nb::rv_policy::copy);
  // An axis is a size, a step in the tensor, and a step in the index.
  using Axis = std::array<int64_t, 3>;
  nb::class_<ShardPart>(module, "ShardPart")
      .def(
          "__init__",
          [](ShardPart* self, int64_t start, int64_t index, const Axis& rows, const Axis& columns) {
            if (rows[0] < 1 || columns[0] < 1) fail("a part cannot be empty");
            new (self) ShardPart();
            self->stride = {start,   index,      rows[0], columns[0],
                            rows[1], columns[1], rows[2], columns[2]};
          },
          "start"_a, "index"_a, "rows"_a, "columns"_a)
      .def_ro("parameter", &ShardPart::parameter)
      .def_ro("stride", &ShardPart::stride)
      .def_ro("shift", &ShardPart::shift)
      .def_prop_ro("region",
                   [](const ShardPart& self) {
                     const auto& [experts, rows, columns] = self.region;
                     return std::tuple(experts.begin, rows.begin, rows.size, columns.begin,
                                       columns.size);
                   })
      .def(
          "digest",
          [](const ShardPart& self, const InBytes& data, const std::string& dtype) {
            return digest_part(self, {bytes_of(data), dtype_named(dtype)});
          },
          "data"_a, "dtype"_a, Release());
}

void bind_exchange(nb::module_& module) {
  nb::class_<Exchange>(module, "Exchange")
      .def(
          "__init__",
          [](Exchange* self, const ModelDescription& model, const Shards& shards,
             const Target& target, int64_t message_bytes, bool mtp_tables) {
            new (self) Exchange(model, labelled(shards), target, message_bytes, mtp_tables,
                                WeightsAccess::release(target));
          },
          "model"_a, "shards"_a, "target"_a, "message_bytes"_a, "mtp_tables"_a = false)
      .def("tensors",
           [](const Exchange& self) {
             std::vector<Header> headers;
             for (const OutputTensor& tensor : self.arrangement().tensors())
               headers.push_back(header_of(tensor.name(), tensor.dtype, tensor.shape()));
             return headers;
           })
      .def("messages", &Exchange::messages, "tensor"_a)
      .def("replicated", &Exchange::replicated);
  nb::class_<SharedSave>(module, "SharedSave")
      .def(
          "__init__",
          [](SharedSave* self, std::shared_ptr<const Exchange> exchange,
             const std::vector<int>& owners, const SaveOptions& options, const Weights* like) {
            new (self) SharedSave(std::move(exchange), owners, options,
                                  like == nullptr ? nullptr : &WeightsAccess::checkpoint(*like));
          },
          "exchange"_a, "owners"_a, "options"_a, "like"_a.none() = nb::none())
      .def(
          "begin",
          [](SharedSave& self, const fs::path& path) {
            return public_call([&] { return self.begin(path); });
          },
          "destination"_a, Release())
      .def(
          "write",
          [](SharedSave& self, const fs::path& folder, size_t tensor, const InBytes& data) {
            self.write(folder, tensor, bytes_of(data));
          },
          "folder"_a, "tensor"_a, "data"_a, Release())
      .def("finish", &SharedSave::finish, "rank"_a)
      .def(
          "publish", [](SharedSave& self) { return public_call([&] { return self.publish(); }); },
          Release())
      .def("abandon", &SharedSave::abandon, Release());
  nb::class_<ShardLoader>(module, "ShardLoader")
      .def(
          "__init__",
          [](ShardLoader* self, const Weights& weights, const ModelDescription& model,
             const Shard& shard) {
            new (self) ShardLoader(WeightsAccess::checkpoint(weights).source, *model.model, shard);
          },
          "weights"_a, "model"_a, "shard"_a)
      .def(
          "read",
          [](ShardLoader& self, size_t tensor, const OutBytes& out, const Resources& resources) {
            run_released(resources, [&](const RunOptions& run) {
              Runner runner(run);
              public_call([&] { self.read(tensor, bytes_of(out), runner); });
            });
          },
          "tensor"_a, "out"_a.noconvert(), "resources"_a);
}

Weights open_for_live(const ModelDescription& model, const fs::path& path,
                      const Downloader& download, const std::string& prefer, bool tolerant,
                      const std::vector<fs::path>& patches) {
  const OpenOptions options{
      .prefer = prefer, .download = wrap(download), .tolerant = tolerant, .patches = patches};
  const nb::gil_scoped_release released;
  return public_call([&] { return WeightsAccess::make(open_for(model, path, options)); });
}

void check_copies(const Weights& weights, const Resources& resources) {
  run_released(resources, [&](const RunOptions& run) {
    CheckedReader reader(*WeightsAccess::checkpoint(weights).source);
    Runner runner(run);
    public_call([&] { check_replicas(reader, runner); });
  });
}

void copy(const std::vector<Copy>& copies,
          const std::vector<std::pair<InBytes, std::string>>& sources, const OutBytes& target,
          const std::string& dtype) {
  std::vector<FlatBuffer> buffers;
  buffers.reserve(sources.size());
  for (const auto& [data, name] : sources) buffers.push_back({bytes_of(data), dtype_named(name)});
  const nb::gil_scoped_release released;
  run_copies(copies, buffers, {bytes_of(target), dtype_named(dtype)});
}

// A process with torch has half a million objects, too many for a loop in Python at each load.
nb::list of_classes(const nb::list& objects, const nb::callable& is_wanted) {
  std::unordered_map<const PyTypeObject*, bool> verdicts;
  nb::list found;
  for (const nb::handle each : objects) {
    const auto [verdict, is_new] = verdicts.try_emplace(Py_TYPE(each.ptr()));
    if (is_new) verdict->second = nb::cast<bool>(is_wanted(each.type()));
    if (verdict->second) found.append(each);
  }
  return found;
}

}  // namespace

void bind_live(nb::module_& module) {
  bind_places(module);
  bind_plan_types(module);
  bind_model(module);
  bind_exchange(module);
  bind_delivery(module);
  module.def("open_for", open_for_live, "model"_a, "path"_a, "download"_a, "prefer"_a,
             "tolerant"_a = false, "patches"_a = std::vector<fs::path>());
  module.def("of_classes", of_classes, "objects"_a, "is_wanted"_a);
  module.def("check_replicas", check_copies, "weights"_a, "resources"_a);
  module.def("copy", copy, "copies"_a, "sources"_a, "target"_a.noconvert(), "dtype"_a);
  module.def(
      "largest_magnitude",
      [](const InBytes& data, const std::string& dtype) {
        return largest_magnitude(bytes_of(data), dtype_named(dtype));
      },
      "data"_a, "dtype"_a, Release());
  module.def(
      "allocate",
      [](size_t size) { return share_bytes(allocate(static_cast<int64_t>(size)), size); },
      "size"_a);
}

}  // namespace reloom::python
