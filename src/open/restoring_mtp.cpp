#include "open/restoring_mtp.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "checkpoint/folder.h"
#include "containers/dcp.h"
#include "layouts/megatron/layout.h"
#include "layouts/mtp.h"
#include "models/config.h"
#include "models/family.h"
#include "models/modules/mtp.h"
#include "models/modules/score_head.h"
#include "open/borrowing.h"
#include "open/shards.h"

namespace reloom {
namespace {

// Each copy lies wherever its original does.
void add_aliases(const Model& model, Layout& layout) {
  for (size_t copy = 0; copy < model.parameters().size(); ++copy) {
    if (!model[copy].original) continue;
    for (StoredTensor& tensor : layout) {
      if (tensor.replica) continue;
      const std::vector<Piece> pieces = tensor.pieces;
      for (Piece piece : pieces) {
        if (piece.parameter != model[copy].original) continue;
        piece.parameter = copy;
        tensor.pieces.push_back(piece);
      }
    }
  }
}

// The names of the tensors that the run started from, as far as they are at hand.
std::vector<std::string> starting_names(std::span<const fs::path> config_folders,
                                        const Supplied& supplied) {
  for (const fs::path& carried : config_folders) {
    const fs::path start = carried.parent_path();
    if (carried.filename() != kCarriedFolder || !is_present(carried / kConfigFile) ||
        !is_present(start / kDcpIndexFile)) {
      continue;
    }
    std::vector<std::string> keys =
        read_dcp(start, [](std::string_view) { return false; }).unwanted;
    if (std::ranges::any_of(keys, is_mtp_key)) return keys;
  }
  return supplied.tensor_names();
}

void add_mtp_of(const Checkpoint& base, Checkpoint& checkpoint) {
  const Settings& theirs = base.model().settings();
  Settings settings = checkpoint.model().settings();
  settings.set(kMtpLayers, theirs[kMtpLayers]);
  settings.set(kMtpFusedExperts, theirs[kMtpFusedExperts]);
  // Tables of another vocabulary are of no use, and engines need none.
  settings.set(kMtpVocabulary, theirs[kMtpVocabulary] && theirs[kVocab] == settings[kVocab]);
  const auto model = std::make_shared<const Model>(settings);
  const auto is_wanted = [&](const Parameter& parameter) {
    return parameter.is_mtp() && (!parameter.original || settings[kMtpVocabulary]);
  };
  complete_from(base, lent_by(base, *model, is_wanted), model, checkpoint);
  checkpoint.config = std::make_shared<Json>(write_config(settings, *checkpoint.config));
}

}  // namespace

bool should_share_vocabulary(const Settings& settings, std::span<const fs::path> config_folders,
                             const Supplied& supplied) {
  if (settings[kMtpLayers] == 0 || settings[kMtpVocabulary] || !can_repeat_vocabulary(settings) ||
      !has_language_head(settings)) {
    return false;
  }
  const ModelDescription start = with_held_mtp({std::make_shared<const Model>(settings), {}},
                                               starting_names(config_folders, supplied));
  const Settings& had = start.model->settings();
  return had[kMtpLayers] == 0 ? !settings[kMtpReleasedBare] : had[kMtpVocabulary];
}

void share_vocabulary_with_mtp(Checkpoint& checkpoint, std::span<const fs::path> config_folders,
                               const Supplied& supplied) {
  const Source& source = *checkpoint.source;
  Settings settings = source.model().settings();
  if (!should_share_vocabulary(settings, config_folders, supplied)) return;
  settings.set(kMtpVocabulary, true);
  const auto model = std::make_shared<const Model>(settings);
  Layout layout = relabelled(source, *model);
  add_aliases(*model, layout);
  checkpoint.source =
      std::make_shared<Source>(model, std::move(layout), source.container(), supplied.tolerant);
}

void spell_mtp_like_base(Checkpoint& checkpoint, const Supplied& supplied) {
  const Source& source = *checkpoint.source;
  Settings settings = source.model().settings();
  if (settings[kMtpLayers] == 0 || settings.family->find(ExpertForm::kApart) == nullptr) return;
  const std::vector<std::string> names = supplied.tensor_names();
  const Settings base = with_stored_mtp(
      settings, [&](std::string_view name) { return std::ranges::count(names, name) > 0; });
  if (base[kMtpLayers] == 0 || base[kMtpFusedExperts] == settings[kMtpFusedExperts]) return;
  settings.set(kMtpFusedExperts, base[kMtpFusedExperts]);
  checkpoint.source =
      std::make_shared<Source>(std::make_shared<const Model>(settings), source.layout(),
                               source.container(), supplied.tolerant);
}

void restore_mtp(Checkpoint& checkpoint, const Supplied& supplied) {
  const Settings& settings = checkpoint.model().settings();
  // A tolerant opening is for a comparison, which must see what is missing.
  if (settings[kMtpLayers] > 0 || supplied.tolerant || !supplied.config || !supplied.base ||
      !has_language_head(settings) || !may_have_mtp(settings, supplied.config->values)) {
    return;
  }
  const std::string context =
      fmt::format("restoring {} from {} (to do without it, give its config.json alone)", kMtpRule,
                  supplied.folder.string());
  in_context(context, [&] {
    const std::optional<Checkpoint> base = supplied.base();
    if (!base || base->model().layers(Tower::kMtp) == 0) return;
    add_mtp_of(*base, checkpoint);
    checkpoint.notes.push_back(fmt::format(
        "the checkpoint has no {}, so that of {} is restored, as it was before training", kMtpRule,
        base->path.string()));
  });
}

}  // namespace reloom
