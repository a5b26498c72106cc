#include "layouts/megatron/parallel.h"

#include <algorithm>
#include <numeric>

#include "base/checked.h"

namespace reloom {
namespace {

void check_sizes(const MegatronParallel& parallel) {
  constexpr int64_t kLargest = 1 << 12;
  for (const auto& [name, size] : {std::pair{"tp", parallel.tp},
                                   {"pp", parallel.pp},
                                   {"ep", parallel.ep},
                                   {"etp", parallel.etp.value_or(1)},
                                   {"vpp", parallel.vpp}}) {
    if (size < 1 || size > kLargest) fail("{} is {}, outside 1 to {}", name, size, kLargest);
  }
}

int64_t share_equally(int64_t layers, int64_t stages) {
  if (layers < 0 || (stages == 0 ? layers != 0 : layers % stages != 0)) {
    fail("{} layers cannot be shared equally among {} pipeline stages", layers, stages);
  }
  return stages == 0 ? 0 : layers / stages;
}

// For each virtual chunk, then each stage.
std::vector<int64_t> count_stage_layers(const MegatronParallel& parallel, int layers) {
  const auto stages = static_cast<size_t>(parallel.pp * parallel.vpp);
  std::vector<int64_t> counts = parallel.stage_layers;
  if (counts.empty()) {
    const auto first = parallel.pp > 1 ? parallel.first_stage_layers : std::nullopt;
    const auto last = parallel.pp > 1 ? parallel.last_stage_layers : std::nullopt;
    const int64_t embedding = parallel.embedding_is_a_layer ? 1 : 0;
    const int64_t loss = parallel.loss_is_a_layer ? 1 : 0;
    const int64_t ends = checked_add(first.value_or(0), last.value_or(0));
    const int64_t middle = share_equally(layers + embedding + loss - std::max<int64_t>(ends, 0),
                                         parallel.pp - (first ? 1 : 0) - (last ? 1 : 0));
    std::vector<int64_t> by_stage(static_cast<size_t>(parallel.pp), middle);
    if (first) by_stage.front() = *first;
    if (last) by_stage.back() = *last;
    for (size_t stage = 0; stage < stages; ++stage) {
      counts.push_back(share_equally(by_stage[stage % by_stage.size()], parallel.vpp));
    }
    counts.front() -= embedding;
    counts.back() -= loss;
  }
  const auto in_range = [&](int64_t count) { return count >= 0 && count <= layers; };
  if (counts.size() != stages || !std::ranges::all_of(counts, in_range) ||
      std::reduce(counts.begin(), counts.end()) != layers) {
    fail("the pipeline's {} stages must hold the model's {} layers between them", stages, layers);
  }
  return counts;
}

}  // namespace

std::vector<MegatronPlace> megatron_places(const MegatronParallel& parallel, int layers,
                                           int64_t tp_rank, int64_t pp_rank, int64_t ep_rank,
                                           int64_t etp_rank) {
  check_sizes(parallel);
  if (pp_rank < 0 || pp_rank >= parallel.pp)
    fail("there is no stage {} of {}", pp_rank, parallel.pp);
  const std::vector<int64_t> counts = count_stage_layers(parallel, layers);
  std::vector<MegatronPlace> places;
  for (int64_t stage = pp_rank; stage < std::ssize(counts); stage += parallel.pp) {
    MegatronPlace& place = places.emplace_back();
    place.tensor = {tp_rank, parallel.tp};
    place.expert_tensor = {etp_rank, parallel.etp.value_or(parallel.tp)};
    place.expert = {ep_rank, parallel.ep};
    place.layers.resize(static_cast<size_t>(counts[static_cast<size_t>(stage)]));
    std::iota(place.layers.begin(), place.layers.end(),
              static_cast<int>(std::reduce(counts.begin(), counts.begin() + stage)));
    place.first = stage == 0;
    place.last = stage + 1 == std::ssize(counts);
  }
  return places;
}

std::vector<MegatronPlace> megatron_places(const MegatronParallel& parallel, int layers,
                                           int64_t rank, int64_t world) {
  check_sizes(parallel);
  const int64_t etp = parallel.etp.value_or(parallel.tp);
  // Attention and the experts divide the same ranks of a stage, each in its own way.
  const int64_t smallest = parallel.pp * std::lcm(parallel.tp, etp * parallel.ep);
  if (world < 1 || world % smallest != 0) {
    fail("tp={}, pp={}, ep={} and etp={} need a multiple of {} ranks, but there are {}",
         parallel.tp, parallel.pp, parallel.ep, etp, smallest, world);
  }
  return megatron_places(parallel, layers, rank % parallel.tp, rank / (world / parallel.pp),
                         rank / etp % parallel.ep, rank % etp);
}

}  // namespace reloom
