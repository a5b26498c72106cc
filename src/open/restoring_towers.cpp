#include "open/restoring_towers.h"

#include "base/json.h"
#include "layouts/hf.h"
#include "layouts/towers.h"
#include "models/config.h"
#include "models/modules/mtp.h"
#include "open/borrowing.h"

namespace reloom {
namespace {

// The base's tensors of the towers, with pieces that name the parameters of `model`.
Layout towers_in(const Checkpoint& base, const Model& model) {
  const Model& theirs = base.model();
  // A release with no codec is carried, but its towers are seldom quantized.
  if (theirs.is_carried()) {
    const Container& container = base.source->container();
    Layout layout = stored_hf_layout(model, [&](std::string_view name) {
                      return container.contains(name);
                    }).layout;
    std::erase_if(layout, [&](const StoredTensor& tensor) { return !is_of_tower(model, tensor); });
    return layout;
  }
  if (theirs.settings()[kTextAlone]) fail("it has no towers either");
  Layout layout = base.source->layout();
  std::erase_if(layout, [&](const StoredTensor& tensor) { return !is_of_tower(theirs, tensor); });
  for (StoredTensor& tensor : layout) {
    for (Piece& piece : tensor.pieces) {
      const Parameter& parameter = theirs[piece.parameter];
      piece.parameter = model.index(parameter.name);
      if (model[piece.parameter].size != parameter.size) {
        fail("{} has another size there", parameter.name);
      }
    }
  }
  return layout;
}

}  // namespace

void restore_towers(Checkpoint& checkpoint, const Supplied& supplied) {
  // A tolerant opening is for a comparison, which must see what is missing.
  if (supplied.tolerant || !supplied.config) return;
  const Source& source = *checkpoint.source;
  Settings settings = source.model().settings();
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
  in_context(fmt::format("restoring the towers from {}", supplied.config->origin), [&] {
    const std::optional<Checkpoint> base = supplied.base ? supplied.base() : std::nullopt;
    settings.set(kTextAlone, !base);
    const auto model = std::make_shared<const Model>(settings);
    Layout layout = relabelled(source, *model);
    Container container = source.container();
    if (base) {
      const bool decode = !is_quantized_like(checkpoint, *base);
      for (StoredTensor& tensor : towers_in(*base, *model)) {
        borrow_tensor(std::move(tensor), *base, decode, layout, container);
      }
      checkpoint.inputs.insert(checkpoint.inputs.end(), base->inputs.begin(), base->inputs.end());
      checkpoint.notes.push_back(
          fmt::format("the checkpoint holds only the language model, so the towers of {} are "
                      "restored, as they were before training",
                      base->path.string()));
    }
    checkpoint.source = std::make_shared<Source>(model, std::move(layout), std::move(container));
  });
}

}  // namespace reloom
