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
#include "source/coded_tensor.h"
#include "tensor/encoding.h"

namespace reloom {

// A chunk that holds weights.
class SourceChunk {
 public:
  SourceChunk(const Container::value_type& tensor, const Chunk& chunk, size_t index)
      : tensor_(&tensor), chunk_(&chunk), index_(index), record_(index) {}

  [[nodiscard]] const std::string& tensor_name() const { return tensor_->first; }
  [[nodiscard]] DType dtype() const { return tensor_->second.dtype; }
  [[nodiscard]] const std::optional<Format>& computed_from() const {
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
  // Of a quantized tensor, the codes if the kernels take them, and otherwise the decoded values.
  const SourceChunk* values = nullptr;
  const CodedTensor* coded = nullptr;
  float shift = 0;  // What the chunk holds is the value plus this.

  // Null unless the kernels decode it.
  [[nodiscard]] const SourceChunk* scales() const {
    return coded != nullptr && coded->codec().fused ? coded->planes[kFusedScales].chunk : nullptr;
  }
  // The chunk that the container has for it: its values or its codes.
  [[nodiscard]] const SourceChunk& stored() const {
    return coded != nullptr ? *coded->planes.front().chunk : *values;
  }
  [[nodiscard]] Encoding encoding() const;
  [[nodiscard]] Format origin() const;
};

// How a parameter is stored, over all its fragments.
struct Storage {
  Encoding encoding = Encoding::kBF16;  // One that holds the values of them all.
  // What they are stored in, or were computed from as a merge's are. Output follows this one.
  Format origin{};
  bool transposed = false;
  bool interleaved = false;
  // Its rows are decoded from planes that are transposed, so many must be read at once.
  bool column_major = false;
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
  [[nodiscard]] const std::shared_ptr<const Model>& shared_model() const { return model_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const Container& container() const { return container_; }
  [[nodiscard]] const std::deque<SourceChunk>& chunks() const { return chunks_; }
  [[nodiscard]] const Storage& storage(size_t parameter) const { return storage_[parameter]; }
  [[nodiscard]] const Flaws& flaws(size_t parameter) const { return flaws_[parameter]; }
  [[nodiscard]] bool is_tolerant() const { return tolerant_; }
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
  // The entry or, if it has the tensor's declared shape, a copy that is folded.
  const Container::value_type& in_own_shape(const StoredTensor& tensor,
                                            const Container::value_type& entry);
  void bind_plain(const StoredTensor& tensor);
  void bind_coded(const StoredTensor& tensor, DType usual);
  const SourceChunk& add_chunk(const Container::value_type& entry, const Chunk& chunk);
  // For a blob that is made of other chunks.
  const SourceChunk& add_derived(const std::string& name, DType dtype, const Dims& shape,
                                 const BlobPtr& blob);
  // One row-major chunk, however the plane is stored.
  const SourceChunk& add_plane(const Container::value_type& entry);
  // For a tensor that is stored with its rows and columns exchanged. Gives it as it is stored.
  const StoredTensor& tolerate_turned(const StoredTensor& tensor,
                                      const Container::value_type& entry, const Dims& expected);
  void add_fragments(const StoredTensor& tensor, const Box& box, const SourceChunk* values,
                     const CodedTensor* coded);
  void check_coverage(size_t parameter, int64_t expert);
  [[nodiscard]] Storage summarise(size_t parameter) const;

  std::shared_ptr<const Model> model_;
  Layout layout_;
  Container container_;
  std::deque<StoredTensor> turned_;
  std::deque<Container::value_type> derived_;
  std::deque<Container::value_type> folded_;
  std::deque<CodedTensor> coded_;
  std::deque<SourceChunk> chunks_;
  std::map<std::pair<const Blob*, int64_t>, size_t> records_;  // By where their CRC starts.
  std::vector<std::vector<std::vector<Fragment>>> fragments_;  // By parameter, then expert.
  std::vector<Fragment> replicas_;
  std::vector<const Blob*> computed_blobs_;
  std::vector<Storage> storage_;
  std::vector<Flaws> flaws_;
  int64_t cuts_ = 0;  // The chunks that folding has added.
  bool tolerant_;
  std::string first_fault_;
};

// The narrowest encoding that holds the values of both.
Encoding common_encoding(Encoding a, Encoding b);

}  // namespace reloom
