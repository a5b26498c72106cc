// The private module behind python/reloom. It mirrors include/reloom and adds no logic.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/text.h"
#include "bindings/calls.h"
#include "cli/command.h"
#include "cli/comparing.h"
#include "reloom/reloom.h"
#include "tensor/dtype.h"

namespace reloom::python {
namespace {

namespace fs = std::filesystem;
using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): literals go unseen.
using Release = nb::call_guard<nb::gil_scoped_release>;
using Strings = std::vector<std::string>;

// Python gives the bytes their type and shape, as it knows each framework's names for them.
using Bytes = nb::ndarray<nb::array_api, std::uint8_t, nb::ndim<1>>;
using TensorParts = std::tuple<std::string, std::string, std::vector<std::int64_t>, Bytes>;
using FindingParts = std::tuple<std::string, std::string, std::string>;

// A note may quote a path, which need not be UTF-8.
Strings all_printable(Strings texts) {
  for (std::string& text : texts) text = printable(text);
  return texts;
}

std::optional<TensorParts> next_tensor(TensorStream& stream, const Resources& resources) {
  std::optional<Tensor> tensor;
  run_released(resources, [&](const RunOptions& run) { tensor = stream.next(run); });
  if (!tensor) return std::nullopt;
  using Memory = std::shared_ptr<std::byte>;
  const nb::capsule owner(new Memory(tensor->data),
                          [](void* memory) noexcept { delete static_cast<Memory*>(memory); });
  const TensorInfo& info = tensor->info;
  auto size = static_cast<size_t>(size_of(find_dtype(&DTypeInfo::name, info.dtype).value()));
  for (const std::int64_t extent : info.shape) size *= static_cast<size_t>(extent);
  return TensorParts(info.name, info.dtype, info.shape, Bytes(tensor->data.get(), {size}, owner));
}

Weights open(const fs::path& path, const std::optional<fs::path>& config, const std::string& prefer,
             const Downloader& download, bool to_compare) {
  const OpenOptions options{.config = config, .prefer = prefer, .download = wrap(download)};
  const nb::gil_scoped_release released;
  return to_compare ? cli::open_to_compare(path, options) : Weights::open(path, options);
}

SaveReport save(const Weights& weights, const fs::path& destination, const Target& target,
                const SaveOptions& options, const Resources& resources) {
  SaveReport report;
  run_released(resources, [&](const RunOptions& run) {
    report = weights.save(destination, target, options, run);
  });
  report.notes = all_printable(report.notes);
  return report;
}

std::tuple<bool, std::vector<FindingParts>> compare(const Weights& a, const Weights& b,
                                                    const Resources& resources) {
  Verdict verdict;
  run_released(resources, [&](const RunOptions& run) { verdict = verify(a, b, run); });
  std::vector<FindingParts> findings;
  findings.reserve(verdict.findings.size());
  for (const Finding& finding : verdict.findings) {
    findings.emplace_back(printable(finding.parameter), finding.cause, printable(finding.detail));
  }
  return {verdict.same, findings};
}

int run_command(const std::vector<nb::bytes>& words, const Downloader& download) {
  Strings args;
  args.reserve(words.size());
  for (const nb::bytes& word : words) args.emplace_back(word.c_str(), word.size());
  const nb::gil_scoped_release released;
  return cli::run_command(args, wrap(download));
}

void bind_options(nb::module_& module) {
  nb::class_<Resources>(module, "Resources")
      .def(nb::init<int, std::int64_t>(), "threads"_a, "max_memory"_a);
  nb::class_<Target>(module, "Target")
      .def(nb::init<std::string, std::string, std::string, std::string>(), "layout"_a, "dtype"_a,
           "quant"_a, "layer_keys"_a);
  nb::class_<SaveOptions>(module, "SaveOptions")
      .def(nb::init<std::int64_t, bool, bool, bool>(), "max_shard_size"_a, "dry_run"_a,
           "overwrite"_a, "fsync"_a);
}

void bind_weights(nb::module_& module) {
  nb::class_<SaveReport>(module, "SaveReport")
      .def_ro("path", &SaveReport::path)
      .def_ro("files", &SaveReport::files)
      .def_ro("tensors", &SaveReport::tensors)
      .def_ro("bytes", &SaveReport::bytes)
      .def_ro("notes", &SaveReport::notes)
      .def_ro("megatron_args", &SaveReport::megatron_args);
  nb::class_<TensorStream>(module, "TensorStream").def("next", next_tensor, "resources"_a);
  nb::class_<Weights>(module, "Weights")
      .def("describe", &Weights::describe)
      .def("config", &Weights::config)
      .def("notes", [](const Weights& weights) { return all_printable(weights.notes()); })
      .def("megatron_args", &Weights::megatron_args)
      .def("tensors", &Weights::tensors, "target"_a, Release())
      .def("save", save, "destination"_a, "target"_a, "options"_a, "resources"_a);
}

void bind(nb::module_& module) {
  translate_errors();
  bind_options(module);
  bind_weights(module);
  module.def("version", version);
  module.def(
      "parse_size", [](const std::string& text) { return parse_size(text); }, "text"_a);
  module.def("open", open, "path"_a, "config"_a.none(), "prefer"_a, "download"_a, "to_compare"_a);
  module.def("verify", compare, "a"_a, "b"_a, "resources"_a);
  module.def("run_command", run_command, "args"_a, "download"_a);
}

}  // namespace
}  // namespace reloom::python

NB_MODULE(_core, module) { reloom::python::bind(module); }  // NOLINT: nanobind's own names.
