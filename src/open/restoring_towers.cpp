#include "open/restoring_towers.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/json.h"
#include "layouts/hf.h"
#include "layouts/towers.h"
#include "models/config.h"
#include "models/modules/decoder.h"
#include "models/modules/mtp.h"
#include "open/borrowing.h"

namespace reloom {
namespace {

// The base's tensors for those parameters of the towers of `model` that `own` lacks.
Layout towers_in(const Checkpoint& base, const Model& model, const Model& own) {
  const auto is_lacking = [&](const Parameter& parameter) {
    return !parameter.is_text() && !own.find(parameter.name);
  };
  const Model& theirs = base.model();
  // A release with no codec is carried, but its towers are seldom quantized.
  if (theirs.is_carried()) {
    const Container& container = base.source->container();
    Layout layout = stored_hf_layout(model, [&](std::string_view name) {
                      return container.contains(name);
                    }).layout;
    std::erase_if(layout, [&](const StoredTensor& tensor) {
      return !is_of_tower(model, tensor) || !is_lacking(model[tensor.pieces.front().parameter]);
    });
    return layout;
  }
  if (theirs.settings()[kTextAlone]) fail("it has no towers either");
  for (const Parameter& parameter : model.parameters()) {
    if (!is_lacking(parameter) || theirs.find(parameter.name)) continue;
    fail("it lacks {}, so its towers are not those of the checkpoint's config", parameter.name);
  }
  return lent_by(base, model, is_lacking);
}

// Whether the base lacks what no rank of Megatron's holds, as the checkpoint's model would have it.
bool lacks_untrained(const Checkpoint& base, Settings settings) {
  const Container& container = base.source->container();
  settings.erase(kTrainedAlone);
  settings = with_held_towers(std::move(settings),
                              [&](std::string_view name) { return container.contains(name); });
  return settings[kTrainedAlone] || settings[kTextAlone];
}

void add_towers_of(const Checkpoint& base, Settings settings, Checkpoint& checkpoint) {
  settings.erase(kTextAlone);
  settings.set(kTrainedAlone, lacks_untrained(base, settings));
  const auto model = std::make_shared<const Model>(settings);
  complete_from(base, towers_in(base, *model, checkpoint.model()), model, checkpoint);
  checkpoint.config = std::make_shared<Json>(write_config(settings, *checkpoint.config));
}

void restore_untrained(Checkpoint& checkpoint, const Supplied& supplied) {
  const std::optional<Checkpoint> base = supplied.base ? supplied.base() : std::nullopt;
  if (!base || lacks_untrained(*base, checkpoint.model().settings())) return;
  add_towers_of(*base, checkpoint.model().settings(), checkpoint);
  checkpoint.notes.push_back(
      fmt::format("the checkpoint lacks the part of a tower that Megatron does not train, so that "
                  "of {} is restored",
                  base->path.string()));
}

}  // namespace

void restore_towers(Checkpoint& checkpoint, const Supplied& supplied) {
  // A tolerant opening is for a comparison, which must see what is missing.
  if (supplied.tolerant || !supplied.config) return;
  const std::string context = fmt::format("restoring the towers from {}", supplied.config->origin);
  Settings settings = checkpoint.model().settings();
  if (settings[kTrainedAlone]) {
    in_context(context, [&] { restore_untrained(checkpoint, supplied); });
    return;
  }
  if (is_text_of(*checkpoint.config, supplied.config->values)) {
    const Json config = with_text_config(supplied.config->values, *checkpoint.config);
    Settings whole = in_context(supplied.config->origin, [&] { return read_config(config); });
    whole.set(kMtpLayers, settings[kMtpLayers]);
    whole.set(kMtpVocabulary, settings[kMtpVocabulary]);
    whole.set(kMtpFusedExperts, settings[kMtpFusedExperts]);
    checkpoint.config = std::make_shared<Json>(write_config(whole, config));
    settings = std::move(whole);
  } else if (!settings[kTextAlone]) {
    return;
  }
  in_context(context, [&] {
    if (const std::optional<Checkpoint> base = supplied.base ? supplied.base() : std::nullopt) {
      add_towers_of(*base, settings, checkpoint);
      checkpoint.notes.push_back(
          fmt::format("the checkpoint holds only the language model, so the towers of {} are "
                      "restored, as they were before training",
                      base->path.string()));
      return;
    }
    settings.set(kTextAlone, true);
    const auto model = std::make_shared<const Model>(settings);
    const Source& source = *checkpoint.source;
    checkpoint.source =
        std::make_shared<Source>(model, relabelled(source, *model), source.container());
  });
}

}  // namespace reloom
