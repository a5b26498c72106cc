#include "save/like.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <optional>
#include <unordered_set>
#include <utility>

#include "base/json.h"
#include "base/text.h"
#include "checkpoint/calibration.h"
#include "checkpoint/companions.h"
#include "layouts/hf.h"
#include "layouts/hooked.h"
#include "layouts/indices.h"
#include "layouts/mtp.h"
#include "models/carried.h"
#include "models/family.h"
#include "models/modules/decoder.h"
#include "models/modules/score_head.h"
#include "models/tensor_names.h"
#include "open/carried_names.h"
#include "open/heads.h"
#include "open/restoring_towers.h"
#include "save/arrangement.h"
#include "save/like_pairing.h"

namespace reloom {
namespace {

const Dims& declared_shape(const StoredTensor& tensor) {
  return tensor.declared ? *tensor.declared : tensor.shape;
}

std::optional<int64_t> stated_count(const Json& config, std::string_view key) {
  const Json* value = find_value(text_config(config), key);
  return value != nullptr && value->is_number_integer() ? std::optional(value->get<int64_t>())
                                                        : std::nullopt;
}

// Whether each value would be at the same place, whatever the parameters' numbers.
bool lie_alike(const StoredTensor& a, const StoredTensor& b) {
  return std::ranges::equal(a.pieces, b.pieces, [](Piece first, const Piece& second) {
    first.parameter = second.parameter;
    return first == second;
  });
}

}  // namespace

class Likeness::Builder {
 public:
  Builder(const Checkpoint& checkpoint, const Release& release, Likeness& made)
      : checkpoint_(checkpoint),
        model_(checkpoint.model()),
        release_(release),
        made_(made),
        vocabulary_(stated_count(*checkpoint.config, "vocab_size")),
        released_vocabulary_(stated_count(*release_.checkpoint().config, "vocab_size")) {}

  void build() {
    in_context(fmt::format("{} is not this model's release", release_.name()), [&] {
      check_kind();
      Counterparts pairing = pair_tensors(model_, *checkpoint_.config, release_);
      made_.layout_ = std::move(pairing.layout);
      made_.cells_.resize(made_.layout_.size());
      for (size_t index = 0; index < made_.layout_.size(); ++index) {
        if (const StoredTensor* theirs = pairing.released[index]) {
          follow(index, *theirs);
        } else {
          add_own(made_.layout_[index]);
        }
      }
      settle_lacking({pairing.released.begin(), pairing.released.end()});
      refuse_clashes();
    });
    copy_set_aside();
    for (const auto& [what, names] : reported_) {
      made_.notes_.push_back(printable(fmt::format("{}: {}", what, list_some(names))));
    }
  }

 private:
  void check_kind() const {
    const Model& theirs = release_.model();
    const bool known = !model_.is_carried() && !theirs.is_carried();
    if (known ? model_.settings().family->class_name != theirs.settings().family->class_name
              : model_.model_type() != theirs.model_type()) {
      fail("it is {}, and the model is {}", theirs.model_type(), model_.model_type());
    }
    const auto depth = stated_count(*checkpoint_.config, "num_hidden_layers");
    const auto released = stated_count(*release_.checkpoint().config, "num_hidden_layers");
    if (depth && released && *depth != *released) {
      fail("it has {}, and the model has {}", count_layers(*released), *depth);
    }
  }

  static std::string count_layers(int64_t count) {
    return fmt::format("{} layer{}", count, count == 1 ? "" : "s");
  }

  // A tensor with a row for each token or label may have more or fewer.
  [[nodiscard]] bool may_resize(const StoredTensor& ours, const StoredTensor& theirs) const {
    Dims shape = declared_shape(ours);
    const Dims& released = declared_shape(theirs);
    if (shape.empty() || shape.size() != released.size()) return false;
    const int64_t rows = std::exchange(shape[0], released[0]);
    return shape == released &&
           ((rows == vocabulary_ && released[0] == released_vocabulary_) ||
            is_embedding_name(ours.name) || is_head_name(ours.name) || is_head_tensor(ours.name));
  }

  void follow(size_t index, const StoredTensor& theirs) {
    StoredTensor& ours = made_.layout_[index];
    const bool resized = declared_shape(ours) != declared_shape(theirs);
    if (resized && !may_resize(ours, theirs)) {
      fail("its tensor {} has the shape {}, and the model's has {}", theirs.name,
           to_string(declared_shape(theirs)), to_string(declared_shape(ours)));
    }
    const bool known = !model_.is_carried() && !release_.model().is_carried();
    if (!resized &&
        (known ? !lie_alike(ours, theirs) : theirs.codec && ours.shape != theirs.shape)) {
      fail("its tensor {} is arranged otherwise than the model's", theirs.name);
    }
    ours.codec = theirs.codec;
    for (const std::string& key : theirs.keys()) {
      const auto& [name, stored] = release_.entry_of(key);
      claimed_.insert(&stored);
      const size_t plane = ours.dictated.size();
      ours.dictated.push_back({name, stored.dtype, stored.shape});
      if (!resized) continue;
      ours.dictated.back().shape =
          ours.codec ? ours.codec->plane_shape(plane, ours.shape) : declared_shape(ours);
    }
    check_cast(ours);
    if (resized) {
      reported_["these have another number of rows than the release's"].push_back(ours.name);
    } else if (ours.codec) {
      made_.cells_[index] = &release_.cells_of(theirs);
    } else {
      undo_rounding(index, release_.entry_of(theirs.name).second);
    }
  }

  // As when a trainer holds a router's f32 bias in bf16.
  void undo_rounding(size_t index, const ContainerTensor& released) {
    const StoredTensor& ours = made_.layout_[index];
    const Source& source = *checkpoint_.source;
    const DType own = plain_output_tensor(source, ours, std::nullopt).dtype;
    if ((own != DType::kBF16 && own != DType::kF16) || own == released.dtype ||
        !is_weight_dtype(released.dtype) || released.chunks.size() != 1) {
      return;
    }
    // A merged value is finer than its dtype, and may only look unchanged once it is cast.
    const auto is_as_stored = [&](const Piece& piece) {
      return piece.parameter != Piece::kPadding &&
             source.storage(piece.parameter).encoding == plain_encoding(own);
    };
    const Chunk& chunk = released.chunks.front();
    if (chunk.framing == Chunk::Framing::kNone && chunk.strides.empty() &&
        std::ranges::all_of(ours.pieces, is_as_stored)) {
      made_.rounded_[index] = {chunk, released.dtype, own};
    }
  }

  void check_cast(const StoredTensor& ours) const {
    const DType own = plain_output_tensor(*checkpoint_.source, ours, std::nullopt).dtype;
    const DType wanted = ours.dictated.front().dtype;
    if (ours.codec && !is_weight_dtype(own)) {
      fail("the model's tensor {} is {}, in a quantization that Reloom cannot decode", ours.name,
           name_of(own));
    }
    if (ours.codec || own == wanted || holds_indices(model_, ours) ||
        (is_weight_dtype(own) && is_weight_dtype(wanted))) {
      return;
    }
    fail("its tensor {} is {}, and the model's is {}, which cannot be cast to that", ours.name,
         name_of(wanted), name_of(own));
  }

  void add_own(const StoredTensor& ours) {
    added_.push_back(ours.name);
    const Parameter& parameter = model_[ours.pieces.front().parameter];
    const bool is_matrix = model_.is_carried() ? parameter.shape.size() > 1 : parameter.is_matrix();
    if (is_matrix && !is_embedding_name(ours.name) && parameter.use != Use::kEmbedding) {
      made_.new_modules_.emplace_back(parent_of(ours.name));
      // transformers holds a layer's experts in one module.
      if (const auto experts = experts_module(ours.name); !experts.empty()) {
        made_.new_modules_.emplace_back(experts);
      }
    }
    reported_["the release lacks these, which are written unquantized"].push_back(ours.name);
  }

  // As with the scales that training with simulated quantization saves beside its weights.
  void refuse_clashes() const {
    for (const std::string& name : added_) {
      const auto found = release_.stored().find(name);
      if (found == release_.stored().end() || !claimed_.contains(&found->second)) continue;
      fail(
          "its {} is part of a quantized weight, and the model has a tensor of its own by that "
          "name",
          name);
    }
  }

  [[nodiscard]] bool predicts_tokens() const {
    if (!model_.is_carried()) return has_language_head(model_.settings());
    const auto has = [&](bool (*test)(std::string_view)) {
      return std::ranges::any_of(model_.parameters(), test, &Parameter::name);
    };
    return has(is_head_name) || !has(is_head_tensor);
  }

  // The release's tensors for which the model has no values.
  void settle_lacking(const std::unordered_set<const StoredTensor*>& paired) {
    const Settings& settings = model_.settings();
    const bool predicts = predicts_tokens();
    const bool lacks_towers = settings[kTextAlone] || settings[kTrainedAlone];
    std::vector<std::string> lacking;
    for (const StoredTensor& theirs : release_.layout()) {
      if (paired.contains(&theirs)) continue;
      if (is_all_padding(theirs)) continue;  // It is set aside.
      const Parameter& parameter = release_.model()[theirs.pieces.front().parameter];
      const bool is_head = is_head_name(theirs.name) || theirs.name.starts_with("lm_head.");
      const bool may_lack = !is_head && may_be_absent(theirs.name, *checkpoint_.config);
      if (parameter.is_mtp() || (may_lack && is_in_extra_layer(theirs.name))) {
        settle_mtp(theirs, predicts);
      } else if (is_head && !predicts) {
        leave_out(theirs,
                  "the model has a score head in place of the release's, which is left out");
      } else if (!parameter.is_text() && lacks_towers) {
        leave_out(theirs, "the model holds no values for the release's towers, which are left out");
      } else if (!may_lack || theirs.codec || theirs.name.find("scale") != std::string::npos) {
        lacking.push_back(theirs.name);
      }
    }
    if (lacking.empty()) return;
    fail("it has {}, which the model lacks{}", list_some(lacking),
         added_.empty() ? ""
                        : fmt::format(", and the model has {} instead. If transformers renames "
                                      "these as it loads them, save the model with save_pretrained",
                                      list_some(added_)));
  }

  [[nodiscard]] bool is_in_extra_layer(std::string_view name) const {
    const std::optional<LayerName> layer = split_at_layer(name);
    const auto depth = stated_count(*checkpoint_.config, "num_hidden_layers");
    return name.find("mtp") != std::string_view::npos ||
           (layer && depth && layer->number >= *depth);
  }

  void settle_mtp(const StoredTensor& theirs, bool predicts) {
    if (!predicts || made_.served_ || model_.layers(Tower::kMtp) > 0) {
      leave_out(theirs,
                fmt::format("the release's {} is left out, where the model has none", kMtpRule));
    } else if (vocabulary_ != released_vocabulary_ && theirs.shape[0] == released_vocabulary_) {
      leave_out(theirs, fmt::format("the release's {} has tables for another vocabulary, which are "
                                    "left out",
                                    kMtpRule));
    } else {
      made_.copies_mtp_ = true;
      for (const std::string& key : theirs.keys()) copy(release_.entry_of(key));
      reported_[fmt::format("the model has no {}, so the release's is restored, as it was before "
                            "training",
                            kMtpRule)]
          .push_back(theirs.name);
    }
  }

  void leave_out(const StoredTensor& theirs, const std::string& why) {
    for (const std::string& key : theirs.keys()) {
      claimed_.insert(&release_.entry_of(key).second);
    }
    left_out_.emplace(parent_of(theirs.name));
    reported_[why].push_back(theirs.name);
  }

  void copy(const Container::value_type& entry) {
    claimed_.insert(&entry.second);
    made_.copies_.insert(entry);
  }

  // What is no weight: scales that calibration found, masks, tables and the like.
  void copy_set_aside() {
    const std::unordered_set<std::string_view> own(added_.begin(), added_.end());
    for (const auto& opened : release_.checkpoint().calibration) {
      const auto& entry = release_.entry_of(opened);
      claimed_.insert(&entry.second);
      if (made_.served_ && is_in_extra_layer(opened.first)) continue;
      if (own.contains(entry.first) || left_out_.contains(std::string(parent_of(opened.first))))
        continue;
      copy(entry);
      reported_
          ["the scales of activations and the KV cache are the release's, as calibrated before "
           "training"]
              .push_back(entry.first);
    }
    if (!checkpoint_.calibration.empty())
      made_.notes_.push_back(lost_calibration_note(checkpoint_));
    if (made_.served_) return;
    const bool same_rope = has_same_rope();
    for (const auto& entry : release_.stored()) {
      const std::string& name = entry.first;
      if (claimed_.contains(&entry.second) || own.contains(name)) continue;
      if (!same_rope && (is_rotary_table(name) || name.ends_with("inv_freq"))) {
        reported_["the model's positions differ from the release's, whose tables are left out"]
            .push_back(name);
        continue;
      }
      copy(entry);
      reported_["these are no weights of the model, and are copied from the release"].push_back(
          name);
    }
  }

  [[nodiscard]] bool has_same_rope() const {
    const auto rope_of = [](const Json& config) {
      auto keys = carried_settings(config).foreign;
      std::erase_if(keys, [](const auto& key) {
        const auto has = [&](const char* part) {
          return key.first.find(part) != std::string::npos;
        };
        return !has("rope") && !has("rotary") && !has("max_position");
      });
      return keys;
    };
    return rope_of(*checkpoint_.config) == rope_of(*release_.checkpoint().config);
  }

  const Checkpoint& checkpoint_;
  const Model& model_;
  const Release& release_;
  Likeness& made_;
  std::optional<int64_t> vocabulary_;
  std::optional<int64_t> released_vocabulary_;
  std::unordered_set<const ContainerTensor*> claimed_;  // Of the release's stored tensors.
  std::unordered_set<std::string> left_out_;            // Its modules.
  std::vector<std::string> added_;
  std::map<std::string, std::vector<std::string>> reported_;  // Names, by what befell them.
};

void check_like_target(const Target& target) {
  if (target.layout != "hf" && target.layout != "vllm" && target.layout != "sglang") {
    fail("--like writes a release's own form, so it needs --to hf, and not {}", target.layout);
  }
  for (const auto& [is_given, option] : {std::pair{!target.quant.empty(), "--quant"},
                                         {!target.quant_only.empty(), "--quant-only"},
                                         {!target.quant_except.empty(), "--quant-except"},
                                         {target.dtype != "keep", "--dtype"}}) {
    if (is_given) {
      fail("--like takes each tensor's dtype and encoding from the release; leave out {}", option);
    }
  }
}

Checkpoint completed_from(const Checkpoint& release, Checkpoint checkpoint) {
  checkpoint.source->require_flawless();
  release.source->require_flawless();
  checkpoint.notes.clear();
  add_missing(release.companions, checkpoint.companions);
  if (checkpoint.model().is_carried()) return checkpoint;
  Supplied supplied;
  supplied.config = {release.path.string(), *release.config};
  supplied.base = [&] { return std::optional(release); };
  if (checkpoint.unmerged) {
    // The two must number their parameters alike.
    Checkpoint before = checkpoint;
    before.source = checkpoint.unmerged;
    restore_towers(before, supplied);
    checkpoint.unmerged = before.source;
  }
  restore_towers(checkpoint, supplied);
  return checkpoint;
}

Likeness::Likeness(const Checkpoint& checkpoint, const Checkpoint& release, bool served)
    : source_(release.source), served_(served) {
  // Its names take as much memory as the plan, and only this needs them.
  const Release files(release);
  config_ = files.config();
  encoding_files_ = files.encoding_files();
  Builder(checkpoint, files, *this).build();
}

std::vector<OutputTensor> Likeness::tensors(const Source& source, const Layout& layout) const {
  const DType usual = main_dtype(source);
  const DType released = main_dtype(*source_);
  std::vector<OutputTensor> all = output_tensors(source, layout, std::nullopt);
  for (OutputTensor& tensor : all) {
    const StoredTensor& stored = *tensor.stored;
    const auto index = static_cast<size_t>(&stored - layout.data());
    if (tensor.plane != kValues) {
      if (tensor.encodes) tensor.released = cells_[index];
    } else if (!stored.dictated.empty()) {
      tensor.dtype = stored.dictated.front().dtype;
      if (rounded_.contains(index)) tensor.rounded = &rounded_.at(index);
    } else if (tensor.dtype == usual && is_weight_dtype(usual) && is_weight_dtype(released) &&
               !source.model()[stored.pieces.front().parameter].keep_f32) {
      tensor.dtype = released;
    }
  }
  std::erase_if(all, [&](const OutputTensor& tensor) {
    return served_ && source.model()[tensor.stored->pieces.front().parameter].is_mtp();
  });
  std::ranges::move(loose_tensors(copies_), std::back_inserter(all));
  return all;
}

}  // namespace reloom
