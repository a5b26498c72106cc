#include <algorithm>
#include <memory>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "cli/adapters.h"
#include "cli/output.h"
#include "cli/subcommand.h"
#include "open/open_lone_adapter.h"
#include "reloom/patch.h"

namespace reloom::cli {
namespace {

struct InspectRequest {
  Overlays overlays;
  std::string path;
  bool tensors = false;
  bool fingerprint = false;
  bool megatron_args = false;
  bool json = false;
};

// {"bf16": 1000, "mxfp4": 2000} gives "bf16 (1,000), mxfp4 (2,000)".
std::string list_counts(const Json& counts) {
  std::vector<std::string> parts;
  for (const auto& item : counts.items()) {
    parts.push_back(fmt::format("{} ({})", item.key(), with_commas(item.value())));
  }
  return join(parts, ", ");
}

void print_sizes(const Json& facts) {
  const auto count = [&](const char* key) { return facts.at(key).get<std::int64_t>(); };
  if (count("moe_layers") > 0) {
    print_row("layers", fmt::format("{} ({} with experts)", count("layers"), count("moe_layers")));
    print_row("experts",
              fmt::format("{} ({} per token)", count("experts"), count("experts_per_token")));
  } else {
    print_row("layers", with_commas(count("layers")));
  }
  print_row("hidden size", with_commas(count("hidden_size")));
  print_row("vocabulary", with_commas(count("vocab_size")));
}

void print_summary(const Json& facts) {
  const auto count = [&](const char* key) { return facts.at(key).get<std::int64_t>(); };
  const bool carried = facts.contains("carried");
  for (const char* key : {"path", "layout"}) print_row(key, facts.at(key).get<std::string>());
  print_row(carried ? "model type" : "family", facts.at("family").get<std::string>());
  if (!carried) print_sizes(facts);
  print_row("parameters", with_commas(count("parameters")));
  print_row("encodings", list_counts(facts.at("encodings")));
  print_row("stored", count_of(count("tensors"), "tensor") + ", " + format_size(count("bytes")));
  print_row("set aside", list_counts(facts.at("set_aside")));
  for (const auto& item : facts.at("details").items()) {
    print_row(item.key(), item.value().get<std::string>());
  }
  print_row("not checked", join(facts.value("not_checked", std::vector<std::string>()), "; "));
  print_row("companions", join(facts.at("companions").get<std::vector<std::string>>(), ", "));
}

void print_tensors(const std::vector<TensorInfo>& tensors) {
  size_t width = 1;
  for (const TensorInfo& tensor : tensors) width = std::max(width, tensor.name.size());
  for (const TensorInfo& tensor : tensors) {
    std::vector<std::string> extents;
    extents.reserve(tensor.shape.size());
    for (const std::int64_t extent : tensor.shape) extents.push_back(std::to_string(extent));
    print_line(
        fmt::format("{:<{}}  {:<4}  [{}]", tensor.name, width, tensor.dtype, join(extents, ", ")));
  }
}

Json fingerprint_json(const Weights& weights, const Common& common) {
  Fingerprint fingerprint;
  common.run([&](const RunOptions& run) { fingerprint = weights.fingerprint(run); });
  Json digests = Json::object();
  for (const auto& [name, digest] : fingerprint.parameters) {
    digests[name] = fmt::format("{:016x}", digest);
  }
  return {{"version", fingerprint.version}, {"parameters", digests}};
}

void print_fingerprint(const Json& fingerprint) {
  print_line(fmt::format("version {}", fingerprint.at("version").get<int>()));
  for (const auto& item : fingerprint.at("parameters").items()) {
    print_line(fmt::format("{}  {}", item.value().get<std::string>(), item.key()));
  }
}

void print_json(const InspectRequest& request, const Weights& weights, const Common& common) {
  Json facts = parse_json(weights.describe());
  if (request.tensors) {
    Json& list = facts["stored_tensors"] = Json::array();
    for (const TensorInfo& tensor : weights.stored_tensors()) {
      list.push_back({{"name", tensor.name}, {"dtype", tensor.dtype}, {"shape", tensor.shape}});
    }
  }
  if (request.fingerprint) facts["fingerprint"] = fingerprint_json(weights, common);
  if (request.megatron_args) facts["megatron_args"] = weights.megatron_args();
  print_verbatim(json_text(facts));
}

int inspect_adapter(const InspectRequest& request, const Common& common) {
  if (request.tensors || request.fingerprint || request.megatron_args) {
    fail("{} holds an adapter; --tensors, --fingerprint and --megatron-args are for a model",
         request.path);
  }
  const Adapter adapter = open_noting(request.path, common);
  if (request.json) {
    print_verbatim(adapter.describe());
  } else {
    print_adapter(adapter);
  }
  return kDone;
}

int inspect_patch(const InspectRequest& request, const std::string& description) {
  if (request.tensors || request.fingerprint || request.megatron_args ||
      !request.overlays.empty()) {
    fail("{} is a patch; to inspect what it gives, name its base, and this with --patch",
         request.path);
  }
  if (request.json) {
    print_verbatim(description);
    return kDone;
  }
  const Json facts = parse_json(description);
  const auto text = [&](const char* key) { return facts.at(key).get<std::string>(); };
  print_row("path", text("path"));
  print_row("layout", fmt::format("patch, version {}", facts.at("version").get<int>()));
  print_row(facts.at("carried").get<bool>() ? "model type" : "family", text("family"));
  print_row("changed", fmt::format("{} of {}", with_commas(facts.at("changed")),
                                   count_of(facts.at("values"), "value")));
  print_row("stored", format_size(facts.at("bytes")));
  for (const char* key : {"before", "after"}) print_row(key, text(key));
  return kDone;
}

// Empty if it is an adapter, and its base is given.
std::optional<Weights> open_model(const std::string& path, const OpenOptions& options) {
  try {
    return Weights::open(path, options);
  } catch (const Error&) {
    if (options.lora || !options.patches.empty() || !options.config ||
        !names_adapter(path, options))
      throw;
    return std::nullopt;
  }
}

int inspect(const InspectRequest& request, const Common& common) {
  if (const auto patch = describe_patch(request.path)) return inspect_patch(request, *patch);
  const std::optional<Weights> opened = open_model(request.path, common.open);
  if (!opened) return inspect_adapter(request, common);
  const Weights& weights = *opened;
  common.print_notes(weights.notes());
  if (request.json) {
    print_json(request, weights, common);
    return kDone;
  }
  // A list comes alone, so that a script can use it as it is.
  if (!request.tensors && !request.fingerprint && !request.megatron_args) {
    print_summary(parse_json(weights.describe()));
  }
  if (request.tensors) print_tensors(weights.stored_tensors());
  if (request.fingerprint) print_fingerprint(fingerprint_json(weights, common));
  if (request.megatron_args) print_line(shell_words(weights.megatron_args()));
  return kDone;
}

}  // namespace

Action declare_inspect(const Arguments& arguments) {
  const auto request = std::make_shared<InspectRequest>();
  arguments.required("PATH", "", request->path, "A checkpoint, an adapter, a patch or a hub id");
  arguments.flag("--tensors", request->tensors, "List the stored tensors");
  arguments.flag("--fingerprint", request->fingerprint,
                 "Read every weight, and list a digest of each parameter");
  arguments.flag("--megatron-args", request->megatron_args,
                 "Print the flags that make Megatron-LM build this model");
  arguments.flag("--json", request->json, "Print one JSON object");
  request->overlays.declare(arguments, "PATH");
  return
      [request](const Common& common) { return inspect(*request, common.with(request->overlays)); };
}

}  // namespace reloom::cli
