// The private module behind python/reloom. It mirrors include/reloom and adds no logic.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "adapters/adapter_form.h"
#include "api/state.h"
#include "base/choice.h"
#include "base/json.h"
#include "base/text.h"
#include "bindings/arrays.h"
#include "bindings/bundles.h"
#include "bindings/deltas.h"
#include "bindings/live.h"
#include "bindings/megatron.h"
#include "bindings/models.h"
#include "bindings/patches.h"
#include "bindings/traces.h"
#include "checkpoint/hub.h"
#include "checkpoint/inventory.h"
#include "cli/command.h"
#include "cli/comparing.h"
#include "layouts/hooked.h"
#include "models/config.h"
#include "open/open_lone_adapter.h"
#include "reloom/adapter.h"
#include "reloom/reloom.h"
#include "save/save.h"

namespace reloom::python {
namespace {

namespace fs = std::filesystem;
using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): literals go unseen.
using Strings = std::vector<std::string>;

// A note may quote a path, which need not be UTF-8.
Strings all_printable(Strings texts) {
  for (std::string& text : texts) text = printable(text);
  return texts;
}

// A finding may quote one too.
void make_printable(std::vector<Finding>& findings) {
  for (Finding& finding : findings) {
    finding.parameter = printable(finding.parameter);
    finding.detail = printable(finding.detail);
  }
}

TensorStream tensors(const Weights& weights, const Target& target, const Resources& resources) {
  std::optional<TensorStream> stream;
  run_released(resources, [&](const RunOptions& run) { stream = weights.tensors(target, run); });
  return std::move(stream).value();  // NOLINT(bugprone-unchecked-optional-access)
}

std::optional<TensorParts> next_tensor(TensorStream& stream, const Resources& resources) {
  std::optional<Tensor> tensor;
  run_released(resources, [&](const RunOptions& run) { tensor = stream.next(run); });
  if (!tensor) return std::nullopt;
  return parts_of(*tensor);
}

TensorParts logits(const Weights& weights, std::int64_t sequences,
                   const std::vector<std::int64_t>& ids, const Resources& resources) {
  Tensor tensor;
  run_released(resources, [&](const RunOptions& run) {
    tensor = weights.logits({sequences, ids}, run);
  });
  return parts_of(tensor);
}

Fingerprint fingerprint(const Weights& weights, const Resources& resources) {
  Fingerprint result;
  run_released(resources, [&](const RunOptions& run) { result = weights.fingerprint(run); });
  return result;
}

std::string config_for_hooked(const Weights& weights) {
  return json_text(hooked_config(WeightsAccess::checkpoint(weights).model()));
}

Weights open(const fs::path& path, const std::optional<fs::path>& config, const std::string& prefer,
             const Downloader& download, bool to_compare, bool tolerant,
             const std::optional<fs::path>& lora, bool carry, const std::optional<fs::path>& like,
             const std::vector<fs::path>& patches) {
  const OpenOptions options{.config = config,
                            .prefer = prefer,
                            .download = wrap(download),
                            .tolerant = tolerant,
                            .lora = lora,
                            .carry = carry,
                            .like = like,
                            .patches = patches};
  const nb::gil_scoped_release released;
  return to_compare ? cli::open_to_compare(path, options) : Weights::open(path, options);
}

fs::path locate(const fs::path& path, const Downloader& download, bool weights) {
  return resolve_path_or_hub_id(path, {.download = wrap(download)}, weights);
}

SaveReport save(const Weights& weights, const fs::path& destination, const Target& target,
                const SaveOptions& options, const Resources& resources, const std::string& step) {
  const auto chosen = choose<SaveStep>("step", step,
                                       {{"all", SaveStep::kAll},
                                        {"begin", SaveStep::kBegin},
                                        {"help", SaveStep::kHelp},
                                        {"finish", SaveStep::kFinish}});
  SaveReport report;
  run_released(resources, [&](const RunOptions& run) {
    report = WeightsAccess::save(weights, destination, target, options, run, chosen);
  });
  report.notes = all_printable(report.notes);
  return report;
}

Verdict run_verify(const Weights& a, const Weights* b, const VerifyOptions& options,
                   const Resources& resources) {
  Verdict verdict;
  run_released(resources, [&](const RunOptions& run) {
    verdict = b == nullptr ? verify(a, options, run) : verify(a, *b, options, run);
  });
  make_printable(verdict.findings);
  return verdict;
}

RepairReport run_repair(const Weights& broken, const fs::path& destination, const Weights& base,
                        const Target& target, const SaveOptions& options,
                        const Resources& resources) {
  RepairReport report;
  run_released(resources, [&](const RunOptions& run) {
    report = repair(broken, destination, base, target, options, run);
  });
  report.saved.notes = all_printable(report.saved.notes);
  make_printable(report.repaired);
  return report;
}

Adapter open_adapter_alone(const fs::path& path, const std::optional<fs::path>& config,
                           const Downloader& download, const std::optional<fs::path>& lora,
                           bool carry) {
  const OpenOptions options{
      .config = config, .download = wrap(download), .lora = lora, .carry = carry};
  const nb::gil_scoped_release released;
  return Adapter::open(path, options);
}

SaveReport save_adapter_alone(const Adapter& adapter, const fs::path& destination,
                              const Target& target, const SaveOptions& options,
                              const Resources& resources) {
  SaveReport report;
  run_released(resources, [&](const RunOptions& run) {
    report = adapter.save(destination, target, options, run);
  });
  report.notes = all_printable(report.notes);
  return report;
}

Verdict compare_adapters(const Adapter& a, const Adapter& b, const Resources& resources) {
  Verdict verdict;
  run_released(resources, [&](const RunOptions& run) { verdict = verify(a, b, run); });
  make_printable(verdict.findings);
  return verdict;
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
      .def(nb::init<std::string, std::string, std::string, std::string, std::string>(), "layout"_a,
           "dtype"_a, "quant"_a, "layer_keys"_a, "down_proj"_a = "")
      .def_rw("quant_only", &Target::quant_only)
      .def_rw("quant_except", &Target::quant_except)
      .def(
          "set_like",
          [](Target& self, const Weights& release) {
            self.like = std::make_shared<Weights>(release);
          },
          "release"_a);
  nb::class_<SaveOptions>(module, "SaveOptions")
      .def(nb::init<std::int64_t, bool, bool, bool>(), "max_shard_size"_a, "dry_run"_a,
           "overwrite"_a, "fsync"_a)
      .def(
          "set_base",
          [](SaveOptions& self, const Weights& base) {
            self.base = std::make_shared<Weights>(base);
          },
          "base"_a)
      .def_rw("resume", &SaveOptions::resume)
      .def(
          "set_part",
          [](SaveOptions& self, int index, int count) {
            self.part = {index, count};
          },
          "index"_a, "count"_a);
  nb::class_<VerifyOptions>(module, "VerifyOptions")
      .def(nb::init<bool, std::optional<fs::path>, std::optional<double>>(), "logits"_a,
           "against"_a.none(), "max_kl"_a.none());
}

void bind_results(nb::module_& module) {
  nb::class_<QuantizationError>(module, "QuantizationError")
      .def_ro("parameter", &QuantizationError::parameter)
      .def_ro("error", &QuantizationError::error)
      .def_ro("survived", &QuantizationError::survived)
      .def_ro("kept", &QuantizationError::kept)
      .def_ro("rescaled", &QuantizationError::rescaled);
  nb::class_<SaveReport>(module, "SaveReport")
      .def_ro("path", &SaveReport::path)
      .def_ro("files", &SaveReport::files)
      .def_ro("tensors", &SaveReport::tensors)
      .def_ro("bytes", &SaveReport::bytes)
      .def_ro("notes", &SaveReport::notes)
      .def_ro("megatron_args", &SaveReport::megatron_args)
      .def_ro("quantization", &SaveReport::quantization)
      .def_ro("published", &SaveReport::published);
  nb::class_<Finding>(module, "Finding")
      .def_ro("parameter", &Finding::parameter)
      .def_ro("cause", &Finding::cause)
      .def_ro("detail", &Finding::detail);
  nb::class_<LogitsReport>(module, "LogitsReport")
      .def_ro("max_kl", &LogitsReport::max_kl)
      .def_ro("mean_kl", &LogitsReport::mean_kl)
      .def_ro("max_abs", &LogitsReport::max_abs)
      .def_ro("top1_agreement", &LogitsReport::top1_agreement)
      .def_ro("tokens", &LogitsReport::tokens)
      .def_ro("max_kl_allowed", &LogitsReport::max_kl_allowed)
      .def_ro("first_difference", &LogitsReport::first_difference);
  nb::class_<Verdict>(module, "Verdict")
      .def_ro("same", &Verdict::same)
      .def_ro("findings", &Verdict::findings)
      .def_ro("logits", &Verdict::logits);
  nb::class_<RepairReport>(module, "RepairReport")
      .def_ro("saved", &RepairReport::saved)
      .def_ro("repaired", &RepairReport::repaired);
  nb::class_<Fingerprint>(module, "Fingerprint")
      .def_ro("version", &Fingerprint::version)
      .def_ro("parameters", &Fingerprint::parameters);
}

void bind_weights(nb::module_& module) {
  nb::class_<TensorStream>(module, "TensorStream").def("next", next_tensor, "resources"_a);
  nb::class_<Weights>(module, "Weights")
      .def("describe", &Weights::describe)
      .def("config", &Weights::config)
      .def("hooked_config", config_for_hooked)
      .def("notes", [](const Weights& weights) { return all_printable(weights.notes()); })
      .def("megatron_args", &Weights::megatron_args)
      .def("fingerprint", fingerprint, "resources"_a)
      .def("logits", logits, "sequences"_a, "ids"_a, "resources"_a)
      .def("tensors", tensors, "target"_a, "resources"_a)
      .def("save", save, "destination"_a, "target"_a, "options"_a, "resources"_a, "step"_a);
}

void bind_adapters(nb::module_& module) {
  nb::class_<Adapter>(module, "Adapter")
      .def("notes", [](const Adapter& adapter) { return all_printable(adapter.notes()); })
      .def("save", save_adapter_alone, "destination"_a, "target"_a, "options"_a, "resources"_a)
      .def("verify", compare_adapters, "other"_a, "resources"_a);
  module.def("open_adapter", open_adapter_alone, "path"_a, "config"_a.none(), "download"_a,
             "lora"_a.none(), "carry"_a);
  module.def(
      "names_adapter",
      [](const fs::path& path, const Downloader& download) {
        return names_adapter(path, {.download = wrap(download)});
      },
      "path"_a, "download"_a);
  module.def(
      "is_adapter_layout", [](const std::string& layout) { return is_adapter_layout(layout); },
      "layout"_a);
}

void bind(nb::module_& module) {
  // Objects that a model holds in a cycle outlive the interpreter, which is no leak of ours.
  nb::set_leak_warnings(false);
  translate_errors();
  bind_options(module);
  bind_results(module);
  bind_weights(module);
  bind_adapters(module);
  bind_bundles(module);
  bind_deltas(module);
  bind_live(module);
  bind_megatron(module);
  bind_models(module);
  bind_patches(module);
  bind_traces(module);
  module.def("version", version);
  module.def(
      "parse_size", [](const std::string& text) { return parse_size(text); }, "text"_a);
  module.def("open", open, "path"_a, "config"_a.none(), "prefer"_a, "download"_a, "to_compare"_a,
             "tolerant"_a, "lora"_a.none(), "carry"_a, "like"_a.none(), "patches"_a);
  module.def("files_to_fetch", files_to_fetch, "names"_a, "weights"_a);
  module.def("locate", locate, "path"_a, "download"_a, "weights"_a);
  module.def("verify", run_verify, "a"_a, "b"_a.none(), "options"_a, "resources"_a);
  module.def("repair", run_repair, "broken"_a, "destination"_a, "base"_a, "target"_a, "options"_a,
             "resources"_a);
  module.def("run_command", run_command, "args"_a, "download"_a);
}

}  // namespace
}  // namespace reloom::python

NB_MODULE(_core, module) { reloom::python::bind(module); }  // NOLINT: nanobind's own names.
