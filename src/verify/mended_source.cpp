#include "verify/mended_source.h"

#include <cstring>
#include <map>

#include "layouts/resolver.h"
#include "plan/copied_planes.h"
#include "plan/task_builder.h"
#include "source/worker_pool.h"
#include "verify/cell_faults.h"

namespace reloom {
namespace {

// Of packed values, only the codes differ within a word.
void reorder_columns(std::span<std::byte> bytes, size_t plane, DType dtype,
                     const WordOrder& order) {
  if (plane == kFusedCodes) return reordering(4, order.places)(bytes, dtype);
  if (plane != kValues) return;
  const int64_t size = size_of(dtype);
  std::vector<std::byte> word(order.places.size() * static_cast<size_t>(size));
  for (auto to = bytes.begin(); to != bytes.end();) {
    std::copy_n(to, word.size(), word.begin());
    for (const int64_t place : order.places)
      to = std::copy_n(word.begin() + place * size, size, to);
  }
}

// The bytes of broken parameters laid out as they were taken to be: a matrix, or one of its planes.
class GatheredBlob final : public Blob {
 public:
  GatheredBlob(std::shared_ptr<WorkerPool> pool, const OutputTensor& taken,
               const WordOrder* packing)
      : Blob(taken.name(), taken.bytes(taken.stored->shape)),
        pool_(std::move(pool)),
        taken_(*taken.stored),
        tensor_(taken),
        packing_(packing) {
    tensor_.stored = &taken_;
  }

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    const int64_t rows = tensor_.grid.block.rows;  // In a line of bytes.
    const int64_t line = size() / ceil_div(taken_.shape[0], rows);
    Worker worker = pool_->take();
    while (!out.empty()) {
      const int64_t first = offset / line;
      const int64_t count = ceil_div(offset + std::min(std::ssize(out), kMiB), line) - first;
      Box box = Box::whole(taken_.shape);
      box.origin[0] = first * rows;
      box.shape[0] = std::min(count * rows, taken_.shape[0] - box.origin[0]);
      const std::span lines(worker.buffer.reserve(kMiB + 2 * line),
                            static_cast<size_t>(count * line));
      worker.requests.clear();
      request_band(tensor_, box, lines.data(), worker);
      worker.gatherer.gather(worker.requests);
      if (packing_ != nullptr) reorder_columns(lines, tensor_.plane, tensor_.dtype, *packing_);
      const auto wanted = lines.subspan(static_cast<size_t>(offset % line));
      const size_t size = std::min(wanted.size(), out.size());
      std::memcpy(out.data(), wanted.data(), size);
      offset += static_cast<int64_t>(size);
      out = out.subspan(size);
    }
    pool_->give_back(std::move(worker));
  }

  std::shared_ptr<WorkerPool> pool_;
  StoredTensor taken_;
  OutputTensor tensor_;
  const WordOrder* packing_;
};

class Mender {
 public:
  explicit Mender(CheckedReader& reader)
      : source_(reader.source()), pool_(std::make_shared<WorkerPool>(reader)) {}

  void add(size_t parameter, const std::optional<ParameterMatch>& found) {
    const Model& model = source_.model();
    for (int64_t expert = 0; expert < model[parameter].size[kExpert]; ++expert) {
      const Match match = found ? found->experts[static_cast<size_t>(expert)] : Match{0, expert};
      const Misreading& misreading =
          match.misreading == 0 || !found
              ? in_place(parameter)
              : narrowed((*found->misreadings)[match.misreading], parameter);
      // Parameters with one fault share a tensor, and so their reads.
      const auto [entry, is_new] = shared_.try_emplace({&misreading, expert, match.expert});
      if (is_new) entry->second = add_tensor(misreading, expert, match.expert);
      const auto& [index, pieces] = entry->second;
      layout_[index].shift = match.shift;
      std::ranges::copy_if(pieces, std::back_inserter(layout_[index].pieces),
                           [&](const Piece& piece) { return piece.parameter == parameter; });
    }
  }

  std::shared_ptr<const Source> finish() && {
    return std::make_shared<Source>(std::make_shared<Model>(source_.model()), layout_,
                                    std::move(container_));
  }

 private:
  const Misreading& in_place(size_t parameter) {
    const Model& model = source_.model();
    const bool interleaved = source_.storage(parameter).interleaved;
    const std::vector parts = interleaved ? fused_with(model, parameter) : std::vector{parameter};
    const auto [entry, is_new] = in_place_.try_emplace(parts.front());
    if (is_new) entry->second = no_misreading(model, parts, interleaved);
    return entry->second;
  }

  // Where a quantized parameter only traded places with another, the two alone. Joined to others,
  // its blocks might not be whole.
  const Misreading& narrowed(const Misreading& misreading, size_t parameter) {
    const Model& model = source_.model();
    const Storage& storage = source_.storage(parameter);
    const auto& [taken, actual, packing, causes, detail] = misreading;
    if (!storage.origin.codec || storage.interleaved || packing != nullptr ||
        taken.transposed != actual.transposed) {
      return misreading;
    }
    const auto is_whole = [&](const RowRun& run) {
      return run.rows == model[run.parameter].whole()[kRow] && run.step == 1;
    };
    const auto own = std::ranges::find(actual.rows, parameter, &RowRun::parameter);
    if (own == actual.rows.end() || !is_whole(*own)) return misreading;
    const auto other = std::ranges::find(taken.rows, own->position, &RowRun::position);
    if (other == taken.rows.end() || !is_whole(*other) || other->rows != own->rows) {
      return misreading;
    }
    const Misreading alone{{concatenated(model, {other->parameter})},
                           {concatenated(model, {parameter})}};
    return traded_.try_emplace({other->parameter, parameter}, alone).first->second;
  }

  // The quantized tensor that only needs another name, whatever order its cells are in.
  [[nodiscard]] const CodedTensor* held_whole(const StoredTensor& taken,
                                              const StoredTensor& actual) const {
    const Piece& piece = taken.pieces.front();
    const CodedTensor* coded =
        source_.fragments(piece.parameter, piece.region[kExpert].begin).front().coded;
    const bool holds = coded != nullptr && coded->stored->pieces == taken.pieces &&
                       actual.pieces.size() == 1 && actual.pieces.front().along == piece.along &&
                       actual.shape == coded->stored->shape;
    return holds ? coded : nullptr;
  }

  // Empty unless the source's cells can stand for the values in their right places.
  [[nodiscard]] std::vector<OutputTensor> moved_planes(const StoredTensor& taken,
                                                       const StoredTensor& actual,
                                                       const WordOrder* packing) const {
    if (!taken.codec || taken.shape != actual.shape ||
        (packing != nullptr && !taken.codec->fused)) {
      return {};
    }
    const bool on_blocks = std::ranges::all_of(actual.pieces, [&](const Piece& piece) {
      return lies_on_blocks(piece, actual.shape, *taken.codec);
    });
    return on_blocks ? copied_planes(source_, taken) : std::vector<OutputTensor>();
  }

  // Returns its place in the layout, and the pieces that it could hold.
  std::pair<size_t, std::vector<Piece>> add_tensor(const Misreading& misreading, int64_t expert,
                                                   int64_t found_at) {
    const Model& model = source_.model();
    const size_t first = misreading.taken.rows.front().parameter;
    const std::string name = fmt::format("{} ({})", model[first].name, layout_.size());
    const auto lay_out = [&](const Order& order, int64_t index, bool flip) {
      StoredTensor tensor = join_rows(model, name, order.rows, {index, order.transposed != flip});
      tensor.declared.reset();
      return tensor;
    };
    // Transposing both sides changes nothing if they have one shape, and may spare strided reads.
    const bool same_shape =
        lay_out(misreading.taken, 0, false).shape == lay_out(misreading.actual, 0, false).shape;
    const bool flip = same_shape && misreading.packing == nullptr &&
                      misreading.taken.transposed != source_.storage(first).transposed;
    StoredTensor taken = lay_out(misreading.taken, found_at, flip);
    StoredTensor actual = lay_out(misreading.actual, expert, flip);
    const auto add = [&](const OutputTensor& tensor, const Dims& shape) -> ContainerTensor& {
      const auto blob = std::make_shared<GatheredBlob>(pool_, tensor, misreading.packing);
      return container_[tensor.name()] = {
                 tensor.dtype, shape, {{Box::whole(shape), blob, 0, blob->size()}}};
    };
    const Storage& storage = source_.storage(first);
    taken.codec = storage.origin.codec;
    const CodedTensor* whole = misreading.packing == nullptr ? held_whole(taken, actual) : nullptr;
    const std::vector<OutputTensor> planes = whole == nullptr
                                                 ? moved_planes(taken, actual, misreading.packing)
                                                 : std::vector<OutputTensor>();
    for (const OutputTensor& plane : planes) add(plane, plane.shape());
    if (whole != nullptr) {
      taken.codec = whole->stored->codec;
      for (size_t plane = 0; const std::string& key : whole->stored->keys()) {
        container_[taken.codec->plane_name(plane++, name)] = source_.container().at(key);
      }
    } else if (planes.empty()) {
      Encoding encoding = storage.encoding;
      for (const Piece& piece : taken.pieces) {
        encoding = common_encoding(encoding, source_.storage(piece.parameter).encoding);
      }
      taken.codec = nullptr;
      ContainerTensor& values = add({&taken, exact_dtype(encoding)}, actual.shape);
      const bool computed =
          !is_packed(storage.encoding) && storage.origin != Format{exact_dtype(storage.encoding)};
      if (computed) values.computed_from = storage.origin;
    }
    actual.codec = taken.codec;
    std::vector<Piece> pieces = std::exchange(actual.pieces, {});
    layout_.push_back(std::move(actual));
    return {layout_.size() - 1, std::move(pieces)};
  }

  const Source& source_;
  std::shared_ptr<WorkerPool> pool_;
  std::map<size_t, Misreading> in_place_;
  std::map<std::pair<size_t, size_t>, Misreading> traded_;
  std::map<std::tuple<const Misreading*, int64_t, int64_t>, std::pair<size_t, std::vector<Piece>>>
      shared_;
  Layout layout_;
  Container container_;
};

}  // namespace

std::shared_ptr<const Source> mended_source(
    CheckedReader& reader, std::span<const std::optional<ParameterMatch>> matches) {
  Mender mender(reader);
  for (size_t parameter = 0; parameter < matches.size(); ++parameter) {
    mender.add(parameter, matches[parameter]);
  }
  return std::move(mender).finish();
}

}  // namespace reloom
