#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "live/copies.h"
#include "open/shards.h"
#include "save/arrangement.h"

namespace reloom {

// How the tensors of a target layout are put together from live shards. It is planned from names
// and shapes alone, and is the same on every rank.

// What one shard gives to one tensor. Each element of the tensor is in exactly one message.
struct Message {
  size_t shard = 0;
  int64_t count = 0;  // Values, in the tensor's dtype.
  // From the shard's tensors straight into the target, for when both are on one rank.
  std::vector<Copy> direct;
  // Otherwise the sender fills a buffer with `pack`. If it is one run of a shard's tensor, with no
  // cast or shift, `as_stored` is set and that can be sent in its place.
  std::vector<Copy> pack;
  bool as_stored = false;
  // The buffer is this run of the target, and can be received in place. Or else `unpack` spreads
  // it.
  std::optional<int64_t> offset;
  std::vector<Copy> unpack;
};

class Exchange {
 public:
  // Throws unless the shards hold every element. Of replicas, the first shard's is used. A message
  // has at most `message_bytes`, or one line of a matrix. With `mtp_tables`, multi-token prediction
  // layers repeat the model's embedding and head. `release` is `target.like`.
  Exchange(const ModelDescription& description, std::span<const LabelledShard> shards,
           const Target& target, int64_t message_bytes, bool mtp_tables,
           const Checkpoint* release = nullptr);

  // Its weights cannot be read.
  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] const Arrangement& arrangement() const { return arrangement_; }
  [[nodiscard]] size_t shard_count() const { return shard_count_; }
  // For a fragment of its checkpoint.
  [[nodiscard]] static size_t shard_of(const Fragment& fragment);
  // For a tensor of the arrangement.
  [[nodiscard]] std::vector<Message> messages(size_t tensor) const;
  // One from each shard that gives to `band`, for a row-major buffer that holds `frame`. `choose`
  // may put a replica in a fragment's place.
  using Choice = std::function<const Fragment&(const Fragment&)>;
  [[nodiscard]] std::vector<Message> messages_into(const OutputTensor& output, const Box& band,
                                                   const Box& frame, const Choice& choose) const;
  // The shard and the tensor there, for each that holds values which another holds too.
  [[nodiscard]] std::vector<std::pair<size_t, size_t>> replicated() const;

 private:
  Checkpoint checkpoint_;
  Arrangement arrangement_;
  int64_t message_bytes_;
  size_t shard_count_;
};

}  // namespace reloom
