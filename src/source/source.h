#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/fork.h"
#include "containers/container.h"
#include "layouts/layout.h"
#include "models/model.h"
#include "tensor/encoding.h"

namespace reloom {

// A chunk that holds weights.
class SourceChunk {
 public:
  SourceChunk(const Container::value_type& tensor, const Chunk& chunk, size_t index)
      : tensor_(&tensor), chunk_(&chunk), index_(index), record_(index) {}

  [[nodiscard]] const std::string& tensor_name() const { return tensor_->first; }
  [[nodiscard]] DType dtype() const { return tensor_->second.dtype; }
  [[nodiscard]] std::optional<Encoding> computed_from() const {
    return tensor_->second.computed_from;
  }
  [[nodiscard]] const Blob& blob() const { return *chunk_->blob; }
  [[nodiscard]] const Box& box() const { return chunk_->box; }
  // Its number among its source's chunks.
  [[nodiscard]] size_t index() const { return index_; }
  // The number of the first chunk under the same CRC. Views of one torch storage share theirs.
  [[nodiscard]] size_t record() const { return record_; }
  void share_record(size_t first) { record_ = first; }
  // Found at first use, since that takes reads which planning has no need of.
  [[nodiscard]] const Payload& payload() const;

 private:
  const Container::value_type* tensor_;
  const Chunk* chunk_;
  size_t index_;
  size_t record_;
  mutable ForkSafeMutex mutex_;
  mutable std::unique_ptr<const Payload> payload_;
};

// A rectangle of one expert's share of a parameter, and where it is stored.
struct Fragment {
  Piece piece;  // Its origin counts from the chunk's.
  const SourceChunk* values = nullptr;
  const SourceChunk* scales = nullptr;  // MXFP4 only.

  [[nodiscard]] Encoding encoding() const {
    return scales == nullptr ? plain_encoding(values->dtype()) : Encoding::kMxfp4;
  }
};

// How a parameter is stored, over all its fragments.
struct Storage {
  Encoding encoding = Encoding::kBF16;  // One that holds the values of them all.
  // The same, unless the values are computed, as FP8's and a merge's are. Output follows this one.
  Encoding origin = Encoding::kBF16;
  bool transposed = false;
  bool interleaved = false;
};

// What a tolerant source lets pass in a parameter. Each is a description, or empty.
struct Flaws {
  std::string missing;     // It cannot be read.
  std::string transposed;  // It is read as if its tensor were turned back.
};

// A model's weights, wherever and however they are stored. Any region of any parameter can be read
// from it with a Gatherer.
class Source {
 public:
  // Throws unless the container's tensors are exactly the layout's, with its shapes, and their
  // chunks hold every element of every parameter. A tolerant one records Flaws instead.
  Source(std::shared_ptr<const Model> model, Layout layout, Container container,
         bool tolerant = false);
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  ~Source() = default;

  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const Container& container() const { return container_; }
  [[nodiscard]] const std::deque<SourceChunk>& chunks() const { return chunks_; }
  [[nodiscard]] const Storage& storage(size_t parameter) const { return storage_[parameter]; }
  [[nodiscard]] const Flaws& flaws(size_t parameter) const { return flaws_[parameter]; }
  // Throws what a source that is not tolerant would have.
  void require_flawless() const;
  // They tile the expert's matrix.
  [[nodiscard]] std::span<const Fragment> fragments(size_t parameter, int64_t expert) const {
    return fragments_[parameter][static_cast<size_t>(expert)];
  }
  // Of the chunks whose values are computed.
  [[nodiscard]] std::span<const Blob* const> computed_blobs() const { return computed_blobs_; }
  // Second copies of values, which must equal the first.
  [[nodiscard]] std::span<const Fragment> replicas() const { return replicas_; }

 private:
  // Throws, unless the source is tolerant.
  void tolerate(const std::string& fault);
  void note_flaw(const StoredTensor& tensor, std::string Flaws::*flaw, const std::string& text);
  void check_names();
  void bind_plain(const StoredTensor& tensor);
  void bind_packed(const StoredTensor& tensor);
  void add_fragments(const StoredTensor& tensor, const Box& box, const SourceChunk* values,
                     const SourceChunk* scales);
  void check_coverage(size_t parameter, int64_t expert);
  [[nodiscard]] Storage summarise(size_t parameter) const;

  std::shared_ptr<const Model> model_;
  Layout layout_;
  Container container_;
  std::deque<SourceChunk> chunks_;
  std::map<std::pair<const Blob*, int64_t>, size_t> records_;  // By where their CRC starts.
  std::vector<std::vector<std::vector<Fragment>>> fragments_;  // By parameter, then expert.
  std::vector<Fragment> replicas_;
  std::vector<const Blob*> computed_blobs_;
  std::vector<Storage> storage_;
  std::vector<Flaws> flaws_;
  bool tolerant_;
  std::string first_fault_;
};

// The narrowest encoding that holds the values of both.
Encoding common_encoding(Encoding a, Encoding b);
// The same for the dtypes that they are written as.
Encoding common_origin(Encoding a, Encoding b);

// What a stored tensor becomes in a container: its values, or the two halves of a block encoding.
enum class Plane : std::uint8_t { kValues, kCodes, kScales };

// The shape in the container of that plane of a tensor with `shape` values.
Dims plane_shape(const Dims& shape, Plane plane);

// How many values along the last axis share one element of the plane.
constexpr int64_t values_per_element(Plane plane) {
  if (plane == Plane::kValues) return 1;
  return plane == Plane::kCodes ? kMxfp4Block / kMxfp4BlockBytes : kMxfp4Block;
}

}  // namespace reloom
