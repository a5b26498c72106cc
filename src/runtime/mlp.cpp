#include "runtime/mlp.h"

#include <cmath>
#include <limits>
#include <numeric>

namespace reloom {
namespace {

// Experts run in batches, which are enough work for all threads but need little memory.
constexpr size_t kBatchVisits = 256;

// Replaces each up with the activation. Squared ReLU has no gates.
void activate(const Architecture& a, const float* gates, std::span<float> ups) {
  using enum Architecture::Activation;
  const auto limit = static_cast<float>(a.swiglu_limit);
  if (a.activation == kSquared) {
    for (float& up : ups) up *= std::max(up, 0.0F);
  } else if (a.activation == kSilu) {
    for (float& up : ups) up *= silu(*gates++);
  } else if (a.activation == kLimited) {
    for (float& up : ups) up = std::clamp(up, -limit, limit) * silu(std::min(*gates++, limit));
  } else if (a.activation == kGelu) {
    for (float& up : ups) up *= tanh_gelu(*gates++);
  } else {
    for (float& up : ups) {
      const float low = std::min(*gates++, limit);
      up = low / (1 + std::exp(-1.702F * low)) * (std::clamp(up, -limit, limit) + 1);
    }
  }
}

// Puts the experts with the `chosen` largest scores first. NaN ranks highest, so that it shows.
void rank(const float* scores, int64_t chosen, std::vector<int64_t>& experts) {
  std::iota(experts.begin(), experts.end(), 0);
  std::ranges::partial_sort(experts, experts.begin() + chosen, {}, [&](int64_t expert) {
    const bool is_number = !std::isnan(scores[expert]);
    return std::tuple(is_number, is_number ? -scores[expert] : 0, expert);
  });
}

// Puts these experts first instead, and counts those that were not among the first.
int64_t promote(std::span<const int64_t> chosen, std::vector<int64_t>& experts) {
  const auto firsts = experts.begin() + std::ssize(chosen);
  int64_t departures = 0;
  for (const int64_t expert : chosen)
    departures += std::find(experts.begin(), firsts, expert) == firsts ? 1 : 0;
  for (auto place = experts.begin(); const int64_t expert : chosen) {
    const auto found = std::find(place, experts.end(), expert);
    if (found == experts.end())
      fail("a router chose expert {} twice, or there is none such", expert);
    std::iter_swap(place++, found);
  }
  return departures;
}

// Puts first those in the token's row of the table, which may name one twice.
void look_up_experts(const Architecture& a, std::span<const float> table, int64_t id,
                     std::vector<int64_t>& experts) {
  for (int64_t place = 0; place < a.experts_per_token; ++place) {
    experts[place] = static_cast<int64_t>(table[id * a.experts_per_token + place]);
    if (experts[place] >= 0 && experts[place] < a.experts) continue;
    fail("a router's table gives token {} expert {}, but there are {}", id, experts[place],
         a.experts);
  }
}

// Bars the experts outside the token's best groups.
void bar_groups(const Architecture& a, std::vector<float>& merits) {
  if (a.groups_per_token == a.expert_groups) return;
  const int64_t size = a.experts / a.expert_groups;
  std::vector<int64_t> members(size);
  std::vector<float> sums;
  for (int64_t first = 0; first < a.experts; first += size) {
    rank(&merits[first], 2, members);
    sums.push_back(merits[first + members[0]] + merits[first + members[1]]);
  }
  std::vector<int64_t> groups(a.expert_groups);
  rank(sums.data(), a.groups_per_token, groups);
  for (const int64_t group : std::span(groups).subspan(a.groups_per_token)) {
    std::fill_n(&merits[group * size], size, -std::numeric_limits<float>::infinity());
  }
}

// Replaces a token's logits with their sigmoids, and gives what its experts are chosen by.
std::vector<float> sigmoid_merits(const Architecture& a, float* scores,
                                  std::span<const float> correction) {
  std::vector<float> merits(a.experts);
  for (int64_t expert = 0; expert < a.experts; ++expert) {
    scores[expert] =
        a.root_softplus ? std::sqrt(softplus(scores[expert])) : sigmoid(scores[expert]);
    merits[expert] = scores[expert] + (correction.empty() ? 0 : correction[expert]);
  }
  bar_groups(a, merits);
  return merits;
}

// The weights of the first of `ranked`. A softmax of all, renormalised over the chosen, is a
// softmax of the chosen.
std::vector<float> weigh(const Architecture& a, const float* scores,
                         std::span<const int64_t> ranked, float best) {
  const auto odds = [&](int64_t place) {
    const double score = scores[ranked[place]];
    return a.sigmoid_router ? score : std::exp(score - best);
  };
  double sum = 1;
  if (a.normalize_top_k || !a.sigmoid_router) {
    sum = a.sigmoid_router ? 1e-20 : 0;  // Sigmoids can all be zero.
    const int64_t sharing = a.normalize_top_k ? a.experts_per_token : a.experts;
    for (int64_t place = 0; place < sharing; ++place) sum += odds(place);
  }
  std::vector<float> shares(a.experts_per_token);
  for (int64_t place = 0; float& share : shares) {
    share = static_cast<float>(odds(place++) / sum * a.routed_scale);
  }
  return shares;
}

}  // namespace

Mlp::Expert Mlp::visited_by_all(const Activations& normed) {
  Expert all;
  for (int64_t token = 0; token < normed.count(); ++token) all.visits.push_back({token});
  return all;
}

void Mlp::add(int layer, const Activations& normed, Activations& sum) {
  if (!architecture().layers[layer].moe) {
    const Expert all = visited_by_all(normed);
    return run(layer, "mlp", {&all, 1}, normed, sum);
  }
  add_shared(layer, normed, sum);
  add_routed(layer, normed, normed, sum);
}

void Mlp::add_shared(int layer, const Activations& normed, Activations& sum) {
  Expert all = visited_by_all(normed);
  if (model().find(layer, "shared.weigher")) {
    take_input(normed);
    project(layer, "shared.weigher", out_);
    for (Visit& visit : all.visits) visit.share = sigmoid(*out_.row(visit.token));
  }
  if (model().find(layer, "shared.up")) run(layer, "shared", {&all, 1}, normed, sum);
}

void Mlp::add_routed(int layer, const Activations& routed, const Activations& normed,
                     Activations& sum) {
  take_input(routed);
  const std::vector<Expert> experts = route(layer);
  if (!model().find(layer, "latent.in")) return run_in_batches(layer, experts, normed, sum);
  project(layer, "latent.in", latent_in_);
  latent_sum_.zeros(latent_in_.count(), latent_in_.width());
  run_in_batches(layer, experts, latent_in_, latent_sum_);
  add_projection(layer, "latent.out", latent_sum_, sum);
}

void Mlp::run_in_batches(int layer, std::span<const Expert> experts, const Activations& normed,
                         Activations& sum) {
  for (std::span<const Expert> left = experts; !left.empty();) {
    size_t count = 0;
    for (size_t visits = 0; count < left.size() && visits < kBatchVisits; ++count) {
      visits += left[count].visits.size();
    }
    run(layer, "experts", left.first(count), normed, sum);
    left = left.subspan(count);
  }
}

std::vector<Mlp::Expert> Mlp::route(int layer) {
  const Architecture& a = architecture();
  const int64_t tokens = input().count();
  project(layer, "router", out_);

  Routing* given = pass().given;
  std::span<const int64_t> chosen;
  if (given != nullptr) {
    chosen = given->experts[layer];
    if (std::ssize(chosen) != tokens * a.experts_per_token) {
      fail("the router of layer {} made {} choices, not {}", layer, chosen.size(),
           tokens * a.experts_per_token);
    }
  }
  std::vector<Expert> experts(a.experts);
  std::vector<int64_t> ranked(a.experts);
  const std::vector<float> correction = read(layer, "router.correction");
  const std::vector<float> table = read(layer, "router.table");
  const std::vector<float> factors = read(layer, "router.factors");
  for (int64_t token = 0; token < tokens; ++token) {
    float* scores = out_.row(token);
    if (a.sigmoid_router) {
      rank(sigmoid_merits(a, scores, correction).data(), a.experts_per_token, ranked);
    } else {
      rank(scores, a.experts_per_token, ranked);
    }
    const float best = scores[ranked[0]];
    if (!table.empty()) {
      look_up_experts(a, table, pass().tokens.ids[token], ranked);
    } else if (!chosen.empty()) {
      given->choices += a.experts_per_token;
      given->departures +=
          promote(chosen.subspan(token * a.experts_per_token, a.experts_per_token), ranked);
    }
    const std::vector<float> shares = weigh(a, scores, ranked, best);
    for (int64_t place = 0; place < a.experts_per_token; ++place) {
      Expert& expert = experts[ranked[place]];
      expert.index = ranked[place];
      expert.visits.push_back(
          {token, shares[place] * (factors.empty() ? 1 : factors[expert.index])});
    }
  }
  std::erase_if(experts, [](const Expert& expert) { return expert.visits.empty(); });
  return experts;
}

void Mlp::run(int layer, std::string_view module, std::span<const Expert> experts,
              const Activations& normed, Activations& sum) {
  const Architecture& a = architecture();
  const auto matrix = [&](std::string_view name) {
    return model().index(layer, fmt::format("{}.{}", module, name));
  };
  const size_t up = matrix("up");
  const int64_t width = model()[up].size[kRow];
  if (in_.size() < experts.size()) in_.resize(experts.size());

  struct Row {
    Visit visit;
    Operand* in;
    int64_t line;
  };
  std::vector<Row> rows;
  for (size_t e = 0; e < experts.size(); ++e) {
    int64_t line = 0;
    for (const Visit& visit : experts[e].visits) rows.push_back({visit, &in_[e], line++});
  }
  gates_.resize(std::ssize(rows), width);
  ups_.resize(std::ssize(rows), width);
  out_.resize(std::ssize(rows), sum.width());

  // `values` gives the values of a row.
  const auto apply = [&](size_t parameter, int64_t length, Activations& out, Activations* up_out,
                         auto values) {
    std::vector<Product> products;
    int64_t first = 0;
    for (size_t e = 0; e < experts.size(); ++e) {
      in_[e].resize(std::ssize(experts[e].visits), length);
      products.push_back({parameter, &in_[e], out.row(first), experts[e].index,
                          up_out == nullptr ? nullptr : up_out->row(first), up});
      first += in_[e].count();
    }
    team().for_each(rows.size(),
                    [&](int64_t row, size_t) { rows[row].in->set(rows[row].line, values(row)); });
    projector().apply(products);
  };
  const auto visitor = [&](int64_t row) { return normed.row(rows[row].visit.token); };
  if (a.activation == Architecture::Activation::kSquared) {
    apply(up, normed.width(), ups_, nullptr, visitor);
  } else {
    apply(matrix("gate"), normed.width(), gates_, &ups_, visitor);
  }
  apply(matrix("down"), width, out_, nullptr, [&](int64_t row) {
    activate(a, gates_.row(row), {ups_.row(row), static_cast<size_t>(width)});
    return ups_.row(row);
  });
  // On one thread, so that each token's experts add up in one order.
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    sum.add(rows[row].visit.token, out_.row(row), rows[row].visit.share);
  }
}

}  // namespace reloom
