#include <memory>

#include "base/error.h"
#include "base/text.h"
#include "cli/saving.h"
#include "cli/subcommand.h"

namespace reloom::cli {
namespace {

struct SampleRequest {
  std::string destination;
  SampleOptions sample;
  Saving saving;
};

std::uint64_t parse_seed(const std::string& text) {
  const std::optional<std::int64_t> seed = parse_count(text);
  if (!seed) fail("'{}' is not a whole number from 0 to 2^63 - 1", text);
  return static_cast<std::uint64_t>(*seed);
}

int write_sample(const SampleRequest& request, const Common& common) {
  if (common.open.config || common.open.carry || !common.open.prefer.empty()) {
    fail(
        "sample reads no checkpoint, so --config and --prefer do not apply, nor --carry; give a "
        "config to --model");
  }
  SampleOptions what = request.sample;
  what.download = common.open.download;
  request.saving.run(common, [&](const SaveOptions& options, const RunOptions& run) {
    return sample(request.destination, what, options, run);
  });
  return kDone;
}

}  // namespace

Action declare_sample(const Arguments& arguments) {
  const auto request = std::make_shared<SampleRequest>();
  SampleOptions& options = request->sample;
  arguments.required("DST", "PATH", request->destination, "The folder to write");
  arguments.required("--model", "MODEL", options.model,
                     "A config, or one of " + join(sample_presets(), ", "));
  arguments.option(
      "--layers", "N",
      [&options](const std::string& text) { options.layers = parse_positive(text); },
      "Default: the model's own number");
  arguments.option(
      "--seed", "N", [&options](const std::string& text) { options.seed = parse_seed(text); },
      "Default: 0");
  request->saving.declare(arguments);
  return [request](const Common& common) { return write_sample(*request, common); };
}

}  // namespace reloom::cli
