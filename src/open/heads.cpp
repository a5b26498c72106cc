#include "open/heads.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/new_head.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/head_file.h"
#include "containers/safetensors.h"
#include "containers/torch_file.h"
#include "layouts/shard.h"
#include "models/config.h"
#include "models/family.h"
#include "models/modules/decoder.h"
#include "models/modules/score_head.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

constexpr std::string_view kNemoRlHeadFile = "value_head.pt";
constexpr std::array kKnownHeads = {kScoreModule, kRenamedScoreModule, kTrlScoreModule};

std::string weight_of(std::string_view module) { return fmt::format("{}.weight", module); }
std::string bias_of(std::string_view module) { return fmt::format("{}.bias", module); }

// 0 unless it is a matrix.
int64_t rows_in(const ContainerTensor& tensor) {
  return tensor.shape.size() == 2 ? tensor.shape[0] : 0;
}

// Under whatever wraps the language model.
const Container::value_type* find_ending(const Container& tensors, std::string_view ending) {
  const auto found = std::ranges::find_if(tensors, [&](const auto& entry) {
    const std::string& name = entry.first;
    return name.ends_with(ending) &&
           (name.size() == ending.size() || name[name.size() - ending.size() - 1] == '.');
  });
  return found == tensors.end() ? nullptr : &*found;
}

void rename_tensor(Container& container, const std::string& from, const std::string& to) {
  auto node = container.extract(from);
  if (node.empty()) return;
  node.key() = to;
  if (!container.insert(std::move(node)).inserted) {
    fail("{}", printable(fmt::format("the tensors {} and {} would have one name", from, to)));
  }
}

void rename_module(Container& container, std::string_view from, std::string_view to) {
  rename_tensor(container, weight_of(from), weight_of(to));
  rename_tensor(container, bias_of(from), bias_of(to));
}

// The first tensor of a head that is more than one linear layer, or has another name.
std::string foreign_head_tensor(const Container& container) {
  for (const auto& entry : container) {
    std::string name = unwrapped_name(entry.first);
    const auto is_of = [&](std::string_view module) {
      return name == weight_of(module) || name == bias_of(module);
    };
    if (is_head_tensor(name) && std::ranges::none_of(kKnownHeads, is_of)) return name;
  }
  // Early versions of OpenRLHF saved these with the weights.
  return container.contains("mean") && container.contains("std") ? "mean" : "";
}

std::vector<std::string_view> heads_in(const Container& container) {
  std::vector<std::string_view> held(kKnownHeads.begin(), kKnownHeads.end());
  std::erase_if(held,
                [&](std::string_view module) { return !container.contains(weight_of(module)); });
  return held;
}

// Empty if it holds anything else. Such a file is treated like any other beside the weights.
Container read_head_file(const fs::path& file) {
  const BlobPtr blob = open_blob(file);
  const bool pickled = file.filename() != kValueHeadFile;
  Container head;
  try {
    head = pickled ? read_torch_state_dict(blob) : read_safetensors(blob).tensors;
  } catch (const Error&) {
    if (file.extension() != ".pt") throw;  // Many a script saves a whole module under this name.
  }
  rename_module(head, "linear", kTrlScoreModule);
  if (!head.contains(weight_of(kTrlScoreModule))) head.clear();
  return head;
}

const Family& family_in(const Json& config) {
  return *find_family(required_value<std::string>(config, "model_type"));
}

// Only a token classifier has a bias. A class that is stated and can hold the head stays.
ScoreHead in_place_of_head(const ScoreHead& stated, ScoreHead::Form usual, int64_t rows,
                           bool bias) {
  ScoreHead head = stated.replaces() ? stated : ScoreHead{usual};
  if (head.labels == 0) head.labels = rows;
  if (bias && head.form != ScoreHead::kToken) head = {ScoreHead::kToken, head.labels};
  head.bias = bias;
  return head;
}

[[noreturn]] void fail_headless(const Json& config, const std::string& lacking) {
  fail(
      "the config's 'architectures' is {}, but there is no tensor {}, so the head was lost. If "
      "this is a language model, set 'architectures' to [\"{}\"]",
      json_brief(config.at("architectures")), lacking, family_in(config).class_name);
}

// Makes the config state this head, and notes what that changes.
void restate_head(ScoreHead head, Json& config, Checkpoint& checkpoint) {
  const Family& family = family_in(config);
  const ScoreHead stated = stated_head(config);
  if (head.form == ScoreHead::kToken && stated.form != head.form && !head.bias &&
      !has_class(family, head.form) && has_class(family, ScoreHead::kSequence)) {
    head.form = ScoreHead::kSequence;
  }
  state_head(head, family, config);
  if (!head.replaces() || stated.form == head.form) return;
  const bool loads = head.form == ScoreHead::kOwnClass || has_class(family, head.form);
  checkpoint.notes.push_back(
      fmt::format("the weights have a head of {} label{} {} a bias, so the config names {}{}",
                  head.labels, head.labels == 1 ? "" : "s", head.bias ? "with" : "without",
                  config["architectures"][0].get<std::string>(),
                  loads ? "" : ", though transformers has no such class yet"));
}

// transformers keeps the mark and drops the tensors, but a copy may have lost their file too.
void drop_mark_of_value_head(Json& config, Checkpoint& checkpoint) {
  constexpr std::string_view kNote =
      "warning: the config has 'has_value_head', but there is no value head, so this is read as a "
      "plain language model";
  restate_head({}, config, checkpoint);
  if (std::ranges::count(checkpoint.notes, kNote) == 0) checkpoint.notes.emplace_back(kNote);
}

// mbridge and verl's merger export a critic's output_layer under the language head's name. One
// row cannot be a vocabulary.
void take_misnamed_head(Json& config, Container& container, Checkpoint& checkpoint) {
  const auto* found = find_ending(container, kHeadName);
  if (found == nullptr) return;
  const ScoreHead stated = stated_head(config);
  const int64_t rows = rows_in(found->second);
  const bool as_stated = stated.replaces() && rows == stated.labels;
  if ((rows != 1 && !as_stated) || rows == 0 || rows == read_config(config)[kVocab]) return;
  const std::string module = found->first.substr(0, found->first.rfind('.'));
  const ScoreHead head =
      in_place_of_head(stated, ScoreHead::kToken, rows, container.contains(bias_of(module)));
  rename_module(container, module, head.module());
  checkpoint.notes.push_back(
      printable(fmt::format("{} is a critic's head, and is named {}", module, head.module())));
  restate_head(head, config, checkpoint);
}

void set_aside_language_head(const std::string& name, Container& tensors, Checkpoint& checkpoint) {
  checkpoint.notes.push_back(
      printable(fmt::format("{} is set aside, since the config's class has no such head", name)));
  ++checkpoint.set_aside["language head"];
  tensors.erase(tensors.find(name));
}

void fit_named_head(std::string_view module, Json& config, Container& container,
                    Checkpoint& checkpoint, bool tolerant) {
  const ScoreHead stated = stated_head(config);
  const auto* language_head = find_ending(container, kHeadName);
  const int64_t rows = std::max<int64_t>(rows_in(container.at(weight_of(module))), 1);
  const bool bias = container.contains(bias_of(module));
  if (!stated.replaces()) {
    if (module == kTrlScoreModule) {
      return restate_head({ScoreHead::kBeside, 1, true}, config, checkpoint);
    }
    if (language_head != nullptr) {
      fail(
          "unknown tensor {} beside {}. To keep both heads, pass --carry. To keep the first alone, "
          "give a --config whose 'architectures' names a *For{}Classification",
          weight_of(module), printable(language_head->first), bias ? "Token" : "Sequence");
    }
  }
  const bool own = module == kRenamedScoreModule && rows == 1;
  ScoreHead head =
      in_place_of_head(stated, own ? ScoreHead::kOwnClass : ScoreHead::kSequence, rows, bias);
  if (head.form == ScoreHead::kOwnClass) head.renamed = module == kRenamedScoreModule;
  if (stated.form == ScoreHead::kToken && stated.bias && !bias && module == kScoreModule) {
    if (!tolerant) {
      fail(
          "the config's class has a bias, but there is no tensor score.bias. If the head was "
          "trained without, set '{}' to false",
          kScoreBias.name);
    }
    head.bias = true;
  }
  if (language_head != nullptr)
    set_aside_language_head(language_head->first, container, checkpoint);
  rename_module(container, module, head.module());
  restate_head(head, config, checkpoint);
}

bool is_zero_vector(const ContainerTensor& tensor) {
  if (tensor.chunks.size() != 1 || tensor.shape != Dims{1}) return false;
  const Chunk& chunk = tensor.chunks.front();
  if (chunk.box.shape != tensor.shape) return false;
  const std::string bytes =
      chunk.blob->read_string(locate_payload(chunk, tensor.dtype).offset, size_of(tensor.dtype));
  return bytes.find_first_not_of('\0') == std::string::npos;
}

}  // namespace

void add_head_file(const fs::path& folder, Container& container, Checkpoint& checkpoint) {
  // LLaMA-Factory's in the order that it looks for them, and NeMo-RL's.
  for (const std::string_view name :
       {kValueHeadFile, std::string_view{"value_head.bin"}, kNemoRlHeadFile}) {
    const fs::path file = folder / name;
    if (!is_present(file)) continue;
    Container head = read_head_file(file);
    if (head.empty()) continue;
    for (auto& [key, tensor] : head) {
      const auto [held, is_new] = container.try_emplace(key, std::move(tensor));
      // An index may list the file.
      if (is_new || held->second.chunks.front().blob->name() == file.string()) continue;
      fail("{} and the model's own files both hold {}. Remove the stale one", file.string(),
           printable(key));
    }
    checkpoint.details[std::string(kValueHeadDetail)] = name;
    return;
  }
}

void add_nemo_rl_head(const fs::path& iteration, Container& container, Checkpoint& checkpoint) {
  const fs::path above = fs::canonical(iteration).parent_path();
  if (above.filename() != "weights") return;
  add_head_file(above, container, checkpoint);
  const fs::path file = above / kNemoRlHeadFile;
  if (is_present(file) && !checkpoint.details.contains(std::string(kValueHeadDetail))) {
    fail(
        "{} is damaged, or is no state dict of a value head. Copy it again or, to read the model "
        "without it, move it away",
        file.string());
  }
}

bool is_head_tensor(std::string_view name) {
  constexpr std::array kStarts = {"score.",      "v_head.",     "value_head.",
                                  "classifier.", "score_head.", "reward_head."};
  return std::ranges::any_of(kStarts, [&](const char* start) { return name.starts_with(start); });
}

std::string reason_to_carry_head(const Container& container) {
  if (const std::string name = foreign_head_tensor(container); !name.empty()) {
    return fmt::format("since Reloom knows no head with a tensor '{}'", name);
  }
  const std::vector<std::string_view> held = heads_in(container);
  return held.size() > 1 ? fmt::format("since it has both {} and {}", held[0], held[1]) : "";
}

void fit_head(Json& config, Container& container, Checkpoint& checkpoint, bool tolerant) {
  in_context(checkpoint.path.string(), [&] {
    if (const std::vector<std::string_view> held = heads_in(container); !held.empty()) {
      return fit_named_head(held.front(), config, container, checkpoint, tolerant);
    }
    take_misnamed_head(config, container, checkpoint);
    const ScoreHead stated = stated_head(config);
    const std::string weight = weight_of(stated.module());
    if (stated.form == ScoreHead::kBeside) drop_mark_of_value_head(config, checkpoint);
    if (stated.replaces() && !container.contains(weight) && !tolerant)
      fail_headless(config, weight);
  });
}

Container value_head_of(const fs::path& adapter, Checkpoint& checkpoint) {
  Container head;
  add_head_file(adapter, head, checkpoint);
  // TRL's holds the head alone, under the name of a whole model.
  const fs::path trls = adapter / "pytorch_model.bin";
  if (!head.empty() || !is_file(trls)) return head;
  const auto size = fs::file_size(trls);
  if (size == 0 || size > kMiB || is_lfs_pointer(trls)) return head;
  head = read_head_file(trls);
  const auto is_heads = [](const auto& entry) { return entry.first.starts_with(kTrlScoreModule); };
  return std::ranges::all_of(head, is_heads) ? head : Container();
}

void take_value_head_of(const fs::path& adapter, Checkpoint& checkpoint) {
  const Container head = value_head_of(adapter, checkpoint);
  if (head.empty()) return;
  in_context(adapter.string(), [&] {
    if (!has_language_head(checkpoint.model().settings())) {
      fail("it has a value head, and the base has a score head of its own");
    }
    put_head({ScoreHead::kBeside, 1, true}, head, checkpoint);
  });
  checkpoint.inputs.push_back(fs::absolute(head.begin()->second.chunks.front().blob->name()));
}

void fit_megatron_head(std::span<const StatedSettings> trainer, Json& config, Container& tensors,
                       Checkpoint& checkpoint) {
  const ScoreHead stated = stated_head(config);
  const auto* weight = find_ending(tensors, "output_layer.weight");
  if (const auto* value = find_ending(tensors, weight_of(kTrlScoreModule))) {
    if (!stated.replaces()) return restate_head({ScoreHead::kBeside, 1, true}, config, checkpoint);
    const std::string root = value->first.substr(0, value->first.rfind(kTrlScoreModule));
    if (weight != nullptr) set_aside_language_head(weight->first, tensors, checkpoint);
    rename_module(tensors, root + std::string(kTrlScoreModule), root + "output_layer");
    weight = find_ending(tensors, "output_layer.weight");
  }
  const auto* bias = find_ending(tensors, "output_layer.bias");
  const auto* embedding = find_ending(tensors, "embedding.word_embeddings.weight");
  const int64_t rows = weight == nullptr ? 0 : rows_in(weight->second);
  const bool narrow = rows > 0 && embedding != nullptr && rows < rows_in(embedding->second);
  const auto counts_them = [&](const StatedSettings& source) {
    return optional_value<int64_t>(source.values, kLabels.name) == rows;
  };
  // A language head has no bias, and one row cannot be a vocabulary.
  const bool shown = rows == 1 || bias != nullptr || stated.replaces() ||
                     std::ranges::any_of(trainer, counts_them);
  if ((narrow && shown) || (stated.replaces() && rows > 0 && rows == stated.labels)) {
    // Such a one was written for slime.
    if (stated.replaces() && !stated.bias && bias != nullptr && is_zero_vector(bias->second) &&
        trainer.empty()) {
      tensors.erase(tensors.find(bias->first));
      bias = nullptr;
    }
    return restate_head(in_place_of_head(stated, ScoreHead::kToken, rows, bias != nullptr), config,
                        checkpoint);
  }
  if (stated.replaces()) fail_headless(config, "output_layer.weight with a row for each label");
  if (stated.form == ScoreHead::kBeside) drop_mark_of_value_head(config, checkpoint);
  if (narrow && rows < read_config(config)[kVocab]) {
    fail(
        "output_layer.weight has {} rows, fewer than the vocabulary. Check that the config is this "
        "model's. If they are a classifier's labels, give a --config whose 'architectures' names a "
        "*ForSequenceClassification or a "
        "*ForTokenClassification",
        rows);
  }
}

}  // namespace reloom
