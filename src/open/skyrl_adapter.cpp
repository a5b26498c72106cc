#include "open/skyrl_adapter.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/folder.h"
#include "containers/torch_file.h"
#include "layouts/megatron/layout.h"
#include "layouts/shard.h"
#include "models/modules/moe.h"

namespace reloom {
namespace {

struct SkyRank {
  int64_t tp = 0, pp = 0, cp = 0, dp = 0, ep = 0, etp = 0;
};
constexpr int64_t kMostSkyRanks = 1 << 20;

// From "adapter_tp0_pp0_cp0_dp0_ep0_etp0.pt".
std::optional<SkyRank> sky_rank_of(std::string_view name) {
  constexpr std::string_view kStart = "adapter";
  if (!name.starts_with(kStart)) return std::nullopt;
  name.remove_prefix(kStart.size());
  SkyRank rank;
  const std::array<std::pair<std::string_view, int64_t*>, 6> fields = {{{"_tp", &rank.tp},
                                                                        {"_pp", &rank.pp},
                                                                        {"_cp", &rank.cp},
                                                                        {"_dp", &rank.dp},
                                                                        {"_ep", &rank.ep},
                                                                        {"_etp", &rank.etp}}};
  for (const auto& [prefix, field] : fields) {
    const std::string_view part = name.substr(0, name.find_first_of("_.", 1));
    *field = numbered(part, prefix).value_or(kMostSkyRanks);
    if (*field >= kMostSkyRanks) return std::nullopt;
    name.remove_prefix(part.size());
  }
  return name == ".pt" ? std::optional(rank) : std::nullopt;
}

// Where the number after `marker` is in a name.
struct NumberInName {
  size_t at = 0;
  size_t size = 0;
  int64_t value = 0;
};

std::optional<NumberInName> number_after(std::string_view name, std::string_view marker) {
  const size_t start = name.find(marker);
  if (start == std::string_view::npos) return std::nullopt;
  const size_t at = start + marker.size();
  const std::string_view digits = name.substr(at, name.find('.', at) - at);
  const int64_t value = parse_count(digits).value_or(kMostSkyRanks);
  if (value >= kMostSkyRanks) fail("tensor {} has no usable number after {}", name, marker);
  return NumberInName{at, digits.size(), value};
}

// A stage numbers the language model's layers from 0.
std::optional<NumberInName> stage_layer_of(std::string_view name) {
  const bool own = name.starts_with("decoder.") || name.starts_with("language_model.decoder.");
  return own ? number_after(name, "decoder.layers.") : std::nullopt;
}

// A GPT model's keys keep this module's older name. A hybrid model has layers within it.
void respell_mtp(std::string& name) {
  constexpr std::string_view kHeld = ".mtp_model_layer.";
  const size_t at = name.find(kHeld);
  if (at != std::string::npos && name.find(".mtp_model_layer.layers.") == std::string::npos) {
    name.replace(at, kHeld.size(), ".transformer_layer.");
  }
}

class SkyJoiner {
 public:
  SkyJoiner(const fs::path& folder, const Model& model) : model_(model) {
    std::vector<std::pair<SkyRank, std::string>> files;
    int64_t savers = 0;  // Of the distributed checkpoint beside them, which holds the optimizer.
    for (const std::string& name : list_folder(folder)) {
      if (name.ends_with(".distcp")) {
        savers = std::max(savers, numbered(name.substr(0, name.rfind('_')), "__").value_or(0));
      }
      const std::optional<SkyRank> rank = sky_rank_of(name);
      if (!rank) continue;
      files.emplace_back(*rank, name);
      for (const auto field :
           {&SkyRank::tp, &SkyRank::pp, &SkyRank::cp, &SkyRank::dp, &SkyRank::ep, &SkyRank::etp}) {
        sizes_.*field = std::max(sizes_.*field, (*rank).*field + 1);
      }
    }
    const int64_t world = volume({sizes_.tp, sizes_.pp, sizes_.cp, sizes_.dp});
    if (std::ssize(files) != world || world <= savers) {
      fail("it has the adapter's files of {} ranks, of at least {}; the others are missing",
           files.size(), std::max(world, savers + 1));
    }
    std::set<std::array<int64_t, 3>> dense;
    std::set<std::array<int64_t, 3>> experts;
    for (const auto& [rank, name] : files) {
      const bool has_dense = dense.insert({rank.pp, rank.tp, 0}).second;
      const bool has_experts = experts.insert({rank.pp, rank.ep, rank.etp}).second;
      if (has_dense || has_experts) read(folder / name, rank, has_dense, has_experts);
    }
  }

  Container join() && {
    const std::vector<int64_t> firsts = first_layers();
    for (const auto& held : ranks_) {
      const SkyRank& rank = held.first;
      for (const auto& entry : held.second) {
        std::string key = entry.first;
        if (const auto layer = stage_layer_of(key)) {
          const int64_t number = firsts[static_cast<size_t>(rank.pp)] + layer->value;
          key.replace(layer->at, layer->size, std::to_string(number));
        }
        respell_mtp(key);
        in_context("tensor " + entry.first, [&] {
          add(key, entry.second, rank, cut_axis(entry.first, entry.second, held.second));
        });
      }
    }
    return std::move(joined_);
  }

 private:
  static bool is_expert(std::string_view name) {
    return name.find(".experts.") != std::string_view::npos;
  }

  void read(const fs::path& path, const SkyRank& rank, bool dense, bool experts) {
    const BlobPtr blob = open_blob(path);
    Container& own = ranks_.emplace_back(rank, Container()).second;
    in_context(blob->name(), [&] {
      const TorchFile file(blob);
      for (auto& [name, tensor] : file.state_dict(find_entry(file.root(), "model_state_dict"))) {
        if (is_expert(name) ? experts : dense) own[unwrapped_name(name)] = std::move(tensor);
      }
    });
  }

  // No file says how many layers a stage has, but none can have fewer than its names show.
  [[nodiscard]] std::vector<int64_t> first_layers() const {
    std::vector<int64_t> firsts(static_cast<size_t>(sizes_.pp + 1));
    for (const auto& [rank, tensors] : ranks_) {
      int64_t& count = firsts[static_cast<size_t>(rank.pp + 1)];
      for (const auto& [name, tensor] : tensors) {
        if (const auto layer = stage_layer_of(name)) count = std::max(count, layer->value + 1);
      }
    }
    for (size_t stage = 1; stage < firsts.size(); ++stage) firsts[stage] += firsts[stage - 1];
    if (sizes_.pp > 1 && firsts.back() != megatron_layers(model_, LayerKeys::kPerLayer) &&
        firsts.back() != megatron_layers(model_, LayerKeys::kUndoubled)) {
      fail(
          "nothing shows which layers each of its {} pipeline stages had, since some end in layers "
          "with no adapter. Have SkyRL export the adapter or the merged model",
          sizes_.pp);
    }
    return firsts;
  }

  // The axis that tensor parallel ranks share, counted from the last. Empty if each has it all.
  static std::optional<size_t> cut_axis(const std::string& name, const ContainerTensor& tensor,
                                        const Container& others) {
    const size_t side = name.rfind(".linear_");
    const auto in = others.find(name.substr(0, side) + ".linear_in.weight");
    const auto out = others.find(name.substr(0, side) + ".linear_out.weight");
    const auto is_matrix = [&](auto entry) {
      return entry != others.end() && entry->second.shape.size() >= 2;
    };
    if (!is_matrix(in) || !is_matrix(out) || tensor.shape.size() < 2) {
      fail("it is not one of a pair of LoRA's factors");
    }
    const std::string module = name.substr(0, name.find(".adapter."));
    if (module.ends_with(".linear_proj") || module.ends_with(".linear_fc2") ||
        module.ends_with("mixer.out_proj") || module.ends_with("self_attention.out_proj")) {
      return name == in->first ? 0 : 1;
    }
    // Any other's linear_in is cut along the rank, unless the layer is duplicated.
    const Dims& shape = in->second.shape;
    if (shape[shape.size() - 2] == out->second.shape.back()) return std::nullopt;
    return 1;
  }

  void add(std::string key, const ContainerTensor& tensor, const SkyRank& rank,
           std::optional<size_t> cut) {
    const bool expert = is_expert(key);
    const int64_t place = expert ? rank.etp : rank.tp;
    if (!cut && place > 0) return;
    if (tensor.chunks.empty()) fail("it is empty");
    Chunk chunk = tensor.chunks.front();
    Dims shape = tensor.shape;
    if (cut) {
      const size_t axis = shape.size() - 1 - *cut;
      chunk.box.origin[axis] = checked_mul(shape[axis], place);
      shape[axis] = checked_mul(shape[axis], expert ? sizes_.etp : sizes_.tp);
    }
    if (!expert) return add_chunk(key, tensor.dtype, shape, chunk);

    const int64_t all = model_.settings()[kExperts];
    Range experts{all / sizes_.ep * rank.ep, all / sizes_.ep};
    constexpr std::string_view kOneByOne = "local_experts.";
    if (const auto local = number_after(key, kOneByOne)) {
      key.erase(local->at - kOneByOne.size(), kOneByOne.size() + local->size + 1);
      experts = {experts.begin + local->value, 1};
    }
    key = within_experts(std::move(key), "experts.");
    if (shape.size() == 2) {  // These experts share it.
      shape = {all, shape[0], shape[1]};
      chunk.box = {{0, chunk.box.origin[0], chunk.box.origin[1]},
                   {1, chunk.box.shape[0], chunk.box.shape[1]}};
      if (!chunk.strides.empty()) chunk.strides = {0, chunk.strides[0], chunk.strides[1]};
    } else if (std::exchange(shape[0], all) != experts.size) {
      fail("it is for {} experts, but the model implies {}", tensor.shape[0], experts.size);
    }
    for (int64_t first = experts.begin; first < experts.end(); first += chunk.box.shape[0]) {
      chunk.box.origin[0] = first;
      add_chunk(key, tensor.dtype, shape, chunk);
    }
  }

  void add_chunk(const std::string& key, DType dtype, const Dims& shape, const Chunk& chunk) {
    ContainerTensor& whole =
        joined_.try_emplace(key, ContainerTensor{dtype, shape, {}}).first->second;
    if (whole.dtype != dtype || whole.shape != shape || !chunk.box.lies_in(shape)) {
      fail("the ranks' parts of it do not fit together");
    }
    whole.chunks.push_back(chunk);
  }

  const Model& model_;
  SkyRank sizes_;
  std::vector<std::pair<SkyRank, Container>> ranks_;
  Container joined_;
};

}  // namespace

bool holds_skyrl_adapter(const fs::path& folder) {
  return std::ranges::any_of(list_folder(folder),
                             [](const std::string& name) { return sky_rank_of(name).has_value(); });
}

Container join_skyrl_adapter(const fs::path& folder, const Model& model) {
  return in_context(folder.string(), [&] { return SkyJoiner(folder, model).join(); });
}

}  // namespace reloom
