#include <memory>

#include "adapters/adapter_form.h"
#include "base/error.h"
#include "cli/adapters.h"
#include "cli/comparing.h"
#include "cli/saving.h"
#include "cli/subcommand.h"

namespace reloom::cli {
namespace {

struct ConvertRequest {
  Overlays overlays;
  std::string source;
  std::string destination;
  std::string base;
  std::string like;
  Target target;
  Saving saving;
};

int convert_adapter(const ConvertRequest& request, const Common& common) {
  const Adapter adapter = open_noting(request.source, common);
  if (!request.base.empty()) fail("--base is for quantizing; an adapter's base goes in --config");
  if (!request.like.empty()) fail("--like is for a model, and does not apply to an adapter");
  request.saving.run(common, [&](const SaveOptions& options, const RunOptions& run) {
    return adapter.save(request.destination, request.target, options, run);
  });
  return kDone;
}

int convert(const ConvertRequest& request, const Common& common) {
  if (is_adapter_layout(request.target.layout)) return convert_adapter(request, common);
  Target target = request.target;
  OpenOptions open = common.open;
  if (!request.like.empty()) {
    // Its family, if it has one, tells how to read it even for a source that is carried.
    target.like =
        std::make_shared<Weights>(Weights::open(request.like, {.download = open.download}));
    open.like = request.like;
  }
  const Weights weights = Weights::open(request.source, open);
  common.print_notes(weights.notes());
  request.saving.run(common, [&](SaveOptions options, const RunOptions& run) {
    if (!request.base.empty()) {
      options.base =
          std::make_shared<Weights>(open_to_compare(request.base, {.config = common.open.config,
                                                                   .prefer = common.open.prefer,
                                                                   .download = common.open.download,
                                                                   .carry = common.open.carry}));
    }
    return weights.save(request.destination, target, options, run);
  });
  return kDone;
}

}  // namespace

Action declare_convert(const Arguments& arguments) {
  const auto request = std::make_shared<ConvertRequest>();
  Target& target = request->target;
  arguments.required("SRC", "PATH", request->source, "A checkpoint, an adapter or a hub id");
  arguments.required("DST", "PATH", request->destination, "The folder to write");
  arguments.required("--to", "LAYOUT", target.layout,
                     "hf, openai, automodel, hooked, megatron, slime or megatron-bridge. For an "
                     "adapter: peft, vllm or sglang");
  arguments.option("--like", "RELEASE", store_text(request->like),
                   "Give each tensor the name, dtype and encoding that it has in RELEASE, the "
                   "folder or hub id that SRC was trained from");
  declare_form(arguments, target);
  arguments.option(
      "--base", "MODEL", store_text(request->base),
      "When quantizing a fine-tune, report how much of its change from MODEL survives");
  request->saving.declare(arguments);
  request->saving.declare_sharing(arguments);
  request->overlays.declare(arguments, "SRC");
  return
      [request](const Common& common) { return convert(*request, common.with(request->overlays)); };
}

}  // namespace reloom::cli
