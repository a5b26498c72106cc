#include "verify/mended_source.h"

#include <cstring>
#include <map>

#include "layouts/resolver.h"
#include "plan/output_tensor.h"
#include "source/worker_pool.h"

namespace reloom {
namespace {

void swap_column_pairs(std::span<std::byte> bytes, Plane plane, int64_t size) {
  if (plane == Plane::kCodes) {
    for (std::byte& pair : bytes) pair = pair << 4 | pair >> 4;
  } else if (plane == Plane::kValues) {
    for (auto pair = bytes.begin(); pair != bytes.end(); pair += 2 * size) {
      std::swap_ranges(pair, pair + size, pair + size);
    }
  }
}

// The bytes of broken parameters laid out as they were taken to be.
class GatheredBlob final : public Blob {
 public:
  GatheredBlob(std::shared_ptr<WorkerPool> pool, StoredTensor taken, Plane plane, DType dtype,
               bool swaps_nibbles)
      : Blob(taken.name, OutputTensor{nullptr, plane, dtype}.bytes(taken.shape)),
        pool_(std::move(pool)),
        taken_(std::move(taken)),
        tensor_{&taken_, plane, dtype},
        swaps_nibbles_(swaps_nibbles) {}

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    const int64_t line = size() / taken_.shape[0];
    Worker worker = pool_->take();
    while (!out.empty()) {
      Box box = Box::whole(taken_.shape);
      box.origin[0] = offset / line;
      box.shape[0] = ceil_div(offset + std::min(std::ssize(out), kMiB), line) - box.origin[0];
      const std::span lines(worker.buffer.reserve(kMiB + 2 * line),
                            static_cast<size_t>(box.shape[0] * line));
      worker.requests.clear();
      tensor_.request(box, lines.data(), worker.requests);
      worker.gatherer.gather(worker.requests);
      if (swaps_nibbles_) swap_column_pairs(lines, tensor_.plane, size_of(tensor_.dtype));
      const auto wanted = lines.subspan(static_cast<size_t>(offset % line));
      const size_t count = std::min(wanted.size(), out.size());
      std::memcpy(out.data(), wanted.data(), count);
      offset += static_cast<int64_t>(count);
      out = out.subspan(count);
    }
    pool_->give_back(std::move(worker));
  }

  std::shared_ptr<WorkerPool> pool_;
  StoredTensor taken_;
  OutputTensor tensor_;
  bool swaps_nibbles_;
};

class Mender {
 public:
  explicit Mender(CheckedReader& reader)
      : source_(reader.source()), pool_(std::make_shared<WorkerPool>(reader)) {}

  void add(size_t parameter, const std::optional<ParameterMatch>& found) {
    const Model& model = source_.model();
    for (int64_t expert = 0; expert < model[parameter].size[kExpert]; ++expert) {
      const Match match = found ? found->experts[static_cast<size_t>(expert)] : Match{0, expert};
      const Misreading& misreading = match.misreading == 0 || !found
                                         ? in_place(parameter)
                                         : (*found->misreadings)[match.misreading];
      // Parameters with one fault share a tensor, and so their reads.
      const auto [entry, is_new] = shared_.try_emplace({&misreading, expert, match.expert});
      if (is_new) entry->second = add_tensor(misreading, expert, match.expert);
      const auto& [index, pieces] = entry->second;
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

  // Returns its place in the layout, and the pieces that it could hold.
  std::pair<size_t, std::vector<Piece>> add_tensor(const Misreading& misreading, int64_t expert,
                                                   int64_t found_at) {
    const Model& model = source_.model();
    const size_t first = misreading.taken.rows.front().parameter;
    const std::string name = fmt::format("{} ({})", model[first].name, layout_.size());
    const auto lay_out = [&](const Order& order, int64_t index, bool flip) {
      return join_rows(model, name, order.rows, {index, order.transposed != flip});
    };
    // Transposing both sides changes nothing if they have one shape, and may spare strided reads.
    const bool same_shape =
        lay_out(misreading.taken, 0, false).shape == lay_out(misreading.actual, 0, false).shape;
    const bool flip = same_shape && !misreading.swaps_nibbles &&
                      misreading.taken.transposed != source_.storage(first).transposed;
    const StoredTensor taken = lay_out(misreading.taken, found_at, flip);
    StoredTensor actual = lay_out(misreading.actual, expert, flip);

    Encoding encoding = source_.storage(first).encoding;
    for (const Piece& piece : taken.pieces) {
      encoding = common_encoding(encoding, source_.storage(piece.parameter).encoding);
    }
    const auto add_plane = [&](const std::string& key, Plane plane, DType dtype) {
      const Dims shape = plane_shape(actual.shape, plane);
      const auto blob =
          std::make_shared<GatheredBlob>(pool_, taken, plane, dtype, misreading.swaps_nibbles);
      container_[key] = {dtype, shape, {{Box::whole(shape), blob, 0, blob->size()}}};
    };
    if (is_quantized(encoding) && !taken.pieces[0].transposed() && !actual.pieces[0].transposed()) {
      actual.scales_name = name + " scales";
      add_plane(name, Plane::kCodes, DType::kU8);
      add_plane(actual.scales_name, Plane::kScales, DType::kU8);
    } else {
      add_plane(name, Plane::kValues, exact_dtype(encoding));
      if (const Storage& storage = source_.storage(first); storage.origin != storage.encoding) {
        container_[name].computed_from = storage.origin;
      }
    }
    std::vector<Piece> pieces = std::exchange(actual.pieces, {});
    layout_.push_back(std::move(actual));
    return {layout_.size() - 1, std::move(pieces)};
  }

  const Source& source_;
  std::shared_ptr<WorkerPool> pool_;
  std::map<size_t, Misreading> in_place_;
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
