#include "source/source.h"

#include <tuple>
#include <unordered_set>

#include "base/text.h"
#include "source/decoded_blob.h"
#include "source/indices.h"
#include "source/joined_blob.h"
#include "tensor/tiling.h"

namespace reloom {
namespace {

std::string shape_fault(const Container::value_type& entry, const Dims& expected) {
  const auto& [name, tensor] = entry;
  const std::string file = tensor.chunks.empty() ? "" : " in " + tensor.chunks.front().blob->name();
  return fmt::format(
      "tensor {}{} has shape {}, but the config implies {}. Check that the config is this model's",
      name, file, to_string(tensor.shape), to_string(expected));
}

// With its rows and columns exchanged, if it has both.
StoredTensor turned(StoredTensor tensor) {
  if (tensor.pieces.front().along[kColumn].axis == Along::kNowhere) return tensor;
  const size_t last = tensor.shape.size() - 1;
  std::swap(tensor.shape[last - 1], tensor.shape[last]);
  for (Piece& piece : tensor.pieces) {
    std::swap(piece.origin[last - 1], piece.origin[last]);
    std::swap(piece.along[kRow].axis, piece.along[kColumn].axis);
  }
  return tensor;
}

auto rectangle_of(const Fragment& fragment) {
  const auto& [experts, rows, columns] = fragment.piece.region;
  return std::tie(rows.begin, columns.begin, rows.size, columns.size);
}

// The tensor that should hold this element of a parameter.
std::string holder_of(const Layout& layout, size_t parameter, const Region& element) {
  for (const StoredTensor& tensor : layout) {
    for (const Piece& piece : tensor.pieces) {
      const auto meets = [&](Axis axis) {
        return intersect(piece.region[axis], element[axis]).size > 0;
      };
      if (piece.parameter == parameter && !tensor.replica && std::ranges::all_of(kAxes, meets)) {
        return tensor.name;
      }
    }
  }
  return "";
}

// Of a quantized model: the one that holds the most of the values that are not quantized.
DType usual_dtype(const Layout& layout, const Container& container) {
  if (std::ranges::none_of(layout,
                           [](const StoredTensor& each) { return each.codec != nullptr; })) {
    return DType::kBF16;
  }
  std::map<DType, double> counts = {{DType::kBF16, 0}};
  for (const StoredTensor& tensor : layout) {
    const auto found = tensor.codec ? container.end() : container.find(tensor.name);
    if (found == container.end()) continue;
    const Format own = found->second.computed_from.value_or(Format{found->second.dtype});
    if (own.codec || !is_weight_dtype(own.dtype)) continue;
    counts[own.dtype] += static_cast<double>(volume(tensor.shape));
  }
  return std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; })
      ->first;
}

}  // namespace

const Payload& SourceChunk::payload() const {
  const std::scoped_lock lock(mutex_);
  if (!payload_) {
    payload_ = std::make_unique<Payload>(
        in_context("tensor " + tensor_name(), [&] { return locate_payload(*chunk_, dtype()); }));
  }
  return *payload_;
}

Encoding Fragment::encoding() const {
  if (shift != 0) return Encoding::kF32;
  const Encoding plain = plain_encoding(values->dtype());
  return coded != nullptr ? coded->codec().fused.value_or(plain) : plain;
}

Format Fragment::origin() const {
  if (const std::optional<Format>& from = stored().computed_from()) return *from;
  if (coded != nullptr) return {coded->dtype, coded->stored->codec};
  return {shift != 0 ? DType::kF32 : values->dtype()};
}

Encoding common_encoding(Encoding a, Encoding b) {
  if (a == b) return a;
  return exact_dtype(a) == exact_dtype(b) ? plain_encoding(exact_dtype(a)) : Encoding::kF32;
}

Source::Source(std::shared_ptr<const Model> model, Layout layout, Container container,
               bool tolerant)
    : model_(std::move(model)),
      layout_(std::move(layout)),
      container_(std::move(container)),
      storage_(model_->parameters().size()),
      flaws_(model_->parameters().size()),
      tolerant_(tolerant) {
  check_names();
  for (const Parameter& parameter : model_->parameters()) {
    fragments_.emplace_back(static_cast<size_t>(parameter.size[kExpert]));
  }
  const DType usual = usual_dtype(layout_, container_);
  for (const StoredTensor& tensor : layout_) {
    // Only a tolerant source has got here with any missing.
    const auto keys = tolerant_ ? tensor.keys() : std::vector<std::string>();
    const auto lacking = std::ranges::find_if_not(
        keys, [&](const std::string& key) { return container_.contains(key); });
    if (lacking != keys.end()) {
      note_flaw(tensor, &Flaws::missing, "there is no tensor " + *lacking);
    } else if (tensor.codec) {
      bind_coded(tensor, usual);
    } else {
      bind_plain(tensor);
    }
  }
  for (size_t parameter = 0; parameter < fragments_.size(); ++parameter) {
    for (int64_t expert = 0; expert < std::ssize(fragments_[parameter]); ++expert) {
      check_coverage(parameter, expert);
    }
    if ((*model_)[parameter].values() > 0) storage_[parameter] = summarise(parameter);
  }
}

void Source::require_flawless() const {
  if (!first_fault_.empty()) throw_error(first_fault_);
}

void Source::tolerate(const std::string& fault) {
  if (!tolerant_) throw_error(fault);
  if (first_fault_.empty()) first_fault_ = fault;
}

void Source::note_flaw(const StoredTensor& tensor, std::string Flaws::*flaw,
                       const std::string& text) {
  for (const Piece& piece : tensor.pieces) {
    if (piece.parameter == Piece::kPadding) continue;
    std::string& description = flaws_[piece.parameter].*flaw;
    if (description.empty()) description = text;
  }
}

void Source::check_names() {
  std::vector<std::string> missing;
  std::unordered_set<const ContainerTensor*> expected;
  for (const StoredTensor& tensor : layout_) {
    for (std::string& key : tensor.keys()) {
      if (const auto found = container_.find(key); found != container_.end()) {
        expected.insert(&found->second);
      } else {
        missing.push_back(std::move(key));
      }
    }
  }
  std::vector<std::string> unknown;
  for (const auto& [name, tensor] : container_) {
    if (!expected.contains(&tensor)) unknown.push_back(name);
  }
  const std::string faults = name_faults(missing, unknown);
  if (faults.empty()) return;
  const std::string fault =
      faults + ". Check that the checkpoint is complete, and that the config is this model's";
  if (!unknown.empty()) throw_error(fault);
  tolerate(fault);
}

const StoredTensor& Source::tolerate_turned(const StoredTensor& tensor,
                                            const Container::value_type& entry,
                                            const Dims& expected) {
  tolerate(shape_fault(entry, expected) +
           ". If the tensor is transposed, `reloom repair` mends it");
  note_flaw(tensor, &Flaws::transposed,
            fmt::format("{} has the shape {} and not {}", entry.first,
                        to_string(entry.second.shape), to_string(expected)));
  return turned_.emplace_back(turned(tensor));
}

const Container::value_type& Source::in_own_shape(const StoredTensor& tensor,
                                                  const Container::value_type& entry) {
  const auto& [name, stored] = entry;
  if (!tensor.declared || (stored.computed_from && stored.shape == tensor.shape)) return entry;
  if (stored.shape != *tensor.declared) throw_error(shape_fault(entry, *tensor.declared));
  return folded_.emplace_back(name, in_context("tensor " + name, [&] {
                                return folded(entry.second, tensor.shape, cuts_);
                              }));
}

void Source::bind_plain(const StoredTensor& tensor) {
  const auto& entry = in_own_shape(tensor, *container_.find(tensor.name));
  if (holds_indices(*model_, tensor)) {
    // A cast to 16 bits may have rounded them.
    if (!is_index_dtype(entry.second.dtype) && entry.second.dtype != DType::kF32) {
      fail("tensor {} is {}, but it holds indices, which must be i32 or i64", tensor.name,
           name_of(entry.second.dtype));
    }
  } else if (!is_weight_dtype(entry.second.dtype) && !model_->is_carried()) {
    fail("tensor {} is {}, an unsupported quantization; weights must be bf16, f16 or f32",
         tensor.name, name_of(entry.second.dtype));
  }
  if (volume(tensor.shape) == 0) {
    storage_[tensor.pieces.front().parameter].origin = {entry.second.dtype};
    return;
  }
  const bool fits = entry.second.shape == tensor.shape;
  if (!fits && entry.second.shape != turned(tensor).shape) {
    throw_error(shape_fault(entry, tensor.shape));
  }
  const StoredTensor& as_stored = fits ? tensor : tolerate_turned(tensor, entry, tensor.shape);
  for (const Chunk& chunk : entry.second.chunks) {
    if (entry.second.computed_from) computed_blobs_.push_back(chunk.blob.get());
    add_fragments(as_stored, chunk.box, &add_chunk(entry, chunk), nullptr);
  }
}

const SourceChunk& Source::add_chunk(const Container::value_type& entry, const Chunk& chunk) {
  SourceChunk& added = chunks_.emplace_back(entry, chunk, chunks_.size());
  if (chunk.checksum) {
    added.share_record(
        records_.try_emplace({chunk.blob.get(), chunk.checksum->offset}, added.index())
            .first->second);
  }
  return added;
}

const SourceChunk& Source::add_derived(const std::string& name, DType dtype, const Dims& shape,
                                       const BlobPtr& blob) {
  const auto& entry = derived_.emplace_back(
      name, ContainerTensor{dtype, shape, {{Box::whole(shape), blob, 0, blob->size()}}});
  return add_chunk(entry, entry.second.chunks.front());
}

const SourceChunk& Source::add_plane(const Container::value_type& entry) {
  const auto& [name, tensor] = entry;
  if (is_one_run(tensor)) return add_chunk(entry, tensor.chunks.front());
  std::vector<const SourceChunk*> parts;
  parts.reserve(tensor.chunks.size());
  for (const Chunk& chunk : tensor.chunks) parts.push_back(&add_chunk(entry, chunk));
  return add_derived(name, tensor.dtype, tensor.shape, joined_blob(entry, std::move(parts)));
}

void Source::bind_coded(const StoredTensor& tensor, DType usual) {
  const Codec& codec = *tensor.codec;
  tensor.check_codec();
  const std::vector<HeldPlane> held = held_planes(codec, container_, tensor.name);
  const auto& codes = *container_.find(held.front().name);
  const auto fits = [&](const Dims& values) {
    return codec.accepts(0, codes.second.shape, values);
  };
  CodedTensor& coded =
      coded_.emplace_back(CodedTensor{&tensor, {}, nullptr, codec.decoded_dtype(usual), tolerant_});
  if (!codec.needs_rows && !fits(tensor.shape) && fits(turned(tensor).shape)) {
    coded.stored = &tolerate_turned(tensor, codes, codec.plane_shape(0, tensor.shape));
    coded.stored->check_codec();
  }
  const Dims& shape = coded.stored->shape;
  coded.bound = codec.bound_to(shape, held);
  for (const HeldPlane& plane : held) {
    const auto& entry = *container_.find(plane.name);
    const Grid grid = check_plane(coded.codec(), shape, coded.planes.size(), entry);
    coded.planes.push_back({&add_plane(entry), grid});
  }
  const SourceChunk& values = codec.fused ? *coded.planes.front().chunk
                                          : add_derived(codes.first, DType::kF32, shape,
                                                        std::make_shared<DecodedBlob>(coded));
  add_fragments(*coded.stored, Box::whole(shape), &values, &coded);
}

void Source::add_fragments(const StoredTensor& tensor, const Box& box, const SourceChunk* values,
                           const CodedTensor* coded) {
  for (Piece piece : tensor.pieces_in(box)) {
    if (piece.parameter == Piece::kPadding) continue;
    const Range experts = piece.region[kExpert];
    const Along along = piece.along[kExpert];
    for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
      piece.region[kExpert] = {expert, 1};
      auto& list =
          tensor.replica ? replicas_ : fragments_[piece.parameter][static_cast<size_t>(expert)];
      list.push_back({piece, values, coded, tensor.shift});
      if (along.axis != Along::kNowhere)
        piece.origin[static_cast<size_t>(along.axis)] += along.step;
    }
  }
}

void Source::check_coverage(size_t parameter, int64_t expert) {
  std::vector<Fragment>& list = fragments_[parameter][static_cast<size_t>(expert)];
  std::ranges::stable_sort(list, {}, rectangle_of);
  std::vector<Fragment> distinct;
  std::vector<Lattice> rectangles;
  for (const Fragment& fragment : list) {
    const bool repeated =
        !distinct.empty() && rectangle_of(distinct.back()) == rectangle_of(fragment);
    (repeated ? replicas_ : distinct).push_back(fragment);
    const auto [row, column, rows, columns] = rectangle_of(fragment);
    if (!repeated) rectangles.push_back({{row, column}, {rows, columns}, {1, 1}});
  }
  list = std::move(distinct);

  const Parameter& wanted = (*model_)[parameter];
  const auto fault = find_tiling_fault({wanted.size[kRow], wanted.size[kColumn]}, rectangles);
  if (!fault || !flaws_[parameter].missing.empty()) return;
  const Region element = {{{expert, 1}, {fault->position[0], 1}, {fault->position[1], 1}}};
  const std::string holder = holder_of(layout_, parameter, element);
  const std::string text =
      holder.empty()
          ? fmt::format("no rank holds {}, expert {}, from element {}; a rank is missing",
                        wanted.name, expert, to_string(fault->position))
          : fmt::format(
                "the chunks of tensor {} {} {}{}, from element {}; the checkpoint is incomplete or "
                "damaged",
                holder, fault->times == 0 ? "leave a hole in" : "overlap in", wanted.name,
                wanted.per_expert ? fmt::format(", expert {}", expert) : "",
                to_string(fault->position));
  if (fault->times != 0) throw_error(text);
  tolerate(text);
  flaws_[parameter].missing = text;
}

Storage Source::summarise(size_t parameter) const {
  if (!flaws_[parameter].missing.empty()) return {};
  if ((*model_)[parameter].use == Use::kIndices) return {Encoding::kF32, {DType::kF32}};
  const Fragment& first = fragments_[parameter].front().front();
  Storage storage{first.encoding(), first.origin()};
  for (const auto& list : fragments_[parameter]) {
    for (const Fragment& fragment : list) {
      storage.encoding = common_encoding(storage.encoding, fragment.encoding());
      storage.origin = common_format(storage.origin, fragment.origin());
      storage.transposed |= fragment.piece.transposed();
      storage.column_major |=
          fragment.coded != nullptr && fragment.coded->codec().planes.front().transposed;
      storage.interleaved |= fragment.piece.along[kRow].step > 1;
    }
  }
  return storage;
}

}  // namespace reloom
