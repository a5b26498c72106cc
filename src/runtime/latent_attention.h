#pragma once

#include <optional>

#include "runtime/attending.h"
#include "runtime/indexer.h"
#include "runtime/rotary.h"
#include "runtime/step.h"

namespace reloom {

class LatentAttention final : public Step {
 public:
  explicit LatentAttention(const PassContext& pass);

  void add(int layer, const Activations& normed, Activations& sum) override;

 private:
  // Takes as the input the first values of each row, as many as the norm has, normalised.
  void take_latent(int layer, std::string_view norm, Activations& from);
  void project_queries(int layer);
  // From the latent vectors, which end in the rotated part that all heads' keys share.
  void project_keys_and_values(int layer);

  int64_t unrotated_;
  int64_t rotated_;
  Rotary rotary_;
  Attending attending_;
  std::optional<TokenIndexer> indexer_;  // Unless every token sees all those before it.
  Activations query_latent_;
  Activations latent_;
  Activations expanded_;
  Activations queries_;
  Activations keys_;
  Activations values_;
};

}  // namespace reloom
