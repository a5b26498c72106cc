#include "open/deepspeed_files.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "base/blob.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "containers/torch_file.h"
#include "open/deepspeed_states.h"

namespace reloom::deepspeed {
namespace {

constexpr std::string_view kModelSuffix = "_model_states.pt";
constexpr std::string_view kOptimizerSuffix = "_optim_states.pt";

// [bf16_][zero_pp_rank_R_]mp_rank_M_{model,optim}_states.pt
struct StateName {
  bool of_optimizer = false;
  std::optional<int64_t> rank;
  int64_t model_rank = 0;
};

bool skip_word(std::string_view& text, std::string_view word) {
  const bool found = text.starts_with(word);
  if (found) text.remove_prefix(word.size());
  return found;
}

std::optional<int64_t> take_number(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find('_'));
  text.remove_prefix(digits.size());
  return parse_count(digits);
}

std::optional<StateName> parse_state_name(std::string_view text) {
  StateName name;
  if (!skip_word(text, "bf16_")) skip_word(text, "fp16_");
  if (skip_word(text, "zero_pp_rank_")) {
    name.rank = take_number(text);
    if (!name.rank || !skip_word(text, "_")) return std::nullopt;
  }
  const auto model_rank = skip_word(text, "mp_rank_") ? take_number(text) : std::nullopt;
  name.of_optimizer = name.rank && text == kOptimizerSuffix;
  if (!model_rank || (!name.of_optimizer && text != kModelSuffix)) return std::nullopt;
  name.model_rank = *model_rank;
  return name;
}

std::string_view refusal_by_name(const Listing& listing, std::string_view name) {
  if (name.starts_with("layer_") && name.ends_with("-model_states.pt")) {
    return kTensorParallelRefusal;
  }
  if ((name.starts_with("expp_rank_") && name.ends_with(kOptimizerSuffix)) ||
      (name.find("expert_") != std::string_view::npos && name.ends_with(kModelSuffix))) {
    return kExpertParallelRefusal;
  }
  if (name == "offloaded_tensors") {
    return "its weights are in the swap files of DeepSpeed's NVMe offload, which Reloom does not "
           "read. Export the model with its trainer";
  }
  if (name == "zero" && is_folder(listing.folder / name)) {
    return "it is a universal checkpoint of DeepSpeed's, which Reloom does not read. Give the step "
           "that it was made from";
  }
  return "";
}

std::string two_runs(std::string_view first, std::string_view second) {
  return fmt::format("{} and {} are of different runs. Move one run's files away", first, second);
}

std::string lacking_ranks(const RankFiles& files, int64_t count, std::string_view kind) {
  std::vector<int64_t> lacking;
  for (int64_t rank = 0; rank < count; ++rank) {
    if (!files.contains(rank)) lacking.push_back(rank);
  }
  if (lacking.empty()) return "";
  return fmt::format("the {} of {} ranks are missing for rank {}", kind, count,
                     list_ranges(lacking));
}

// No name tells of a missing last rank.
int64_t count_ranks(const fs::path& folder, const Files& files) {
  int64_t count = 0;
  for (const RankFiles* kind : {&files.rank_models, &files.optimizers}) {
    if (!kind->empty()) count = std::max(count, kind->rbegin()->first + 1);
  }
  if (files.optimizers.empty()) return count;
  try {
    return read_optimizer_states(open_blob(folder / files.optimizers.begin()->second)).ranks;
  } catch (const SystemError&) {
    throw;
  } catch (const Error&) {
    return count;  // Reading the save says what is wrong with it.
  }
}

}  // namespace

Files::Files(const Listing& listing) {
  for (const std::string& file : listing.names) {
    if (const std::string_view why = refusal_by_name(listing, file); !why.empty()) {
      refusal = why;
      return;
    }
    const auto name = parse_state_name(file);
    if (!name) continue;
    numbers_model_ranks |= name->model_rank > 0;
    if (name->rank >= kMostRanks) {
      refusal = fmt::format("{} is beyond the limit of {} ranks", file, kMostRanks);
      continue;
    }
    RankFiles& kind = name->of_optimizer ? optimizers : rank_models;
    std::string& place = name->rank ? kind[*name->rank] : whole_model;
    if (!place.empty() && refusal.empty()) {
      refusal = numbers_model_ranks ? std::string{kTensorParallelRefusal} : two_runs(place, file);
    }
    place = file;
  }
  if (refusal.empty() && !whole_model.empty() && !rank_models.empty()) {
    refusal = two_runs(whole_model, rank_models.begin()->second);
  }
}

bool is_state_file(std::string_view name) { return parse_state_name(name).has_value(); }

void check_not_renamed(std::string_view name, std::string_view saved_as) {
  const auto now = parse_state_name(name);
  const auto before = parse_state_name(fmt::format("{}.pt", saved_as));
  if (now && before && (now->rank != before->rank || now->model_rank != before->model_rank)) {
    fail("it was saved as {}.pt, so it is another rank's file", saved_as);
  }
}

std::string find_lack(const Listing& listing) {
  const Files files(listing);
  if (!files.refusal.empty()) return "";
  const FileStamps unrecorded;
  for (const std::string& name : listing.names) {
    if (is_state_file(name) && is_cut_short(*open_blob(listing.folder / name)))
      return name + " is truncated";
  }
  if (files.whole_model.empty() && files.rank_models.empty()) {
    return "the *_model_states.pt that name the tensors are missing";
  }
  if (files.optimizers.empty() && !files.rank_models.empty()) {
    return "the *_optim_states.pt are missing, and under ZeRO-3 only they hold the trained "
           "weights; the *_model_states.pt have placeholders";
  }
  const int64_t count = count_ranks(listing.folder, files);
  std::string lack = lacking_ranks(files.optimizers, count, "*_optim_states.pt");
  if (!lack.empty() || files.rank_models.empty()) return lack;
  return lacking_ranks(files.rank_models, count, "*_model_states.pt");
}

}  // namespace reloom::deepspeed
