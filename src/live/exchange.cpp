#include "live/exchange.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>

#include "open/restoring_mtp.h"

namespace reloom {
namespace {

// Stands for a tensor on some rank.
class RemoteBlob final : public Blob {
 public:
  RemoteBlob(std::string label, int64_t size, std::pair<size_t, size_t> place)
      : Blob(std::move(label), size), place_(place) {}

  // The shard, and the tensor there.
  static std::pair<size_t, size_t> place_of(const Fragment& fragment) {
    return dynamic_cast<const RemoteBlob&>(fragment.values->blob()).place_;
  }

 private:
  void read_checked(int64_t /*offset*/, std::span<std::byte> /*out*/) const override {
    fail("the tensors of {} are not in this process", name());
  }

  std::pair<size_t, size_t> place_;
};

Checkpoint join_remote(const ModelDescription& description, std::span<const LabelledShard> shards,
                       bool mtp_tables) {
  Checkpoint checkpoint = join_shards(description, shards, [&](size_t index, size_t tensor) {
    const Shard& shard = *shards[index].shard;
    const int64_t size =
        checked_mul(volume(shard.layout[tensor].shape), size_of(shard.dtypes[tensor]));
    return Chunk{{},
                 std::make_shared<RemoteBlob>(shards[index].label, size, std::pair(index, tensor)),
                 0,
                 size};
  });
  if (mtp_tables) share_vocabulary_with_mtp(checkpoint, {}, {});
  return checkpoint;
}

bool is_run(int64_t lines, int64_t length, int64_t line, int64_t step) {
  return (length == 1 || step == 1) && (lines == 1 || line == length);
}

// Given `direct`. The sender arranges what it can, so that this work is spread over the ranks.
void plan_transfer(Message& message, bool computes) {
  int64_t lowest = INT64_MAX;
  int64_t highest = 0;
  for (const auto& [tensor, s, shift] : message.direct) {
    message.count += s.lines * s.length;
    lowest = std::min(lowest, s.to);
    highest = std::max(highest, s.to + (s.lines - 1) * s.to_line + (s.length - 1) * s.to_step);
  }
  message.pack = message.direct;
  if (highest - lowest + 1 == message.count) {
    message.offset = lowest;
    for (Copy& copy : message.pack) copy.stride.to -= lowest;
  } else {
    for (int64_t next = 0; Copy & copy : message.pack) {
      Stride& s = copy.stride;
      message.unpack.push_back(
          {0, {next, s.to, s.lines, s.length, s.length, 1, s.to_line, s.to_step}});
      s = {s.from, next, s.lines, s.length, s.from_line, s.from_step, s.length, 1};
      next += s.lines * s.length;
    }
  }
  const Stride& first = message.pack.front().stride;
  message.as_stored = !computes && message.pack.size() == 1 &&
                      is_run(first.lines, first.length, first.from_line, first.from_step) &&
                      is_run(first.lines, first.length, first.to_line, first.to_step);
}

}  // namespace

Exchange::Exchange(const ModelDescription& description, std::span<const LabelledShard> shards,
                   const Target& target, int64_t message_bytes, bool mtp_tables,
                   const Checkpoint* release)
    : checkpoint_(join_remote(description, shards, mtp_tables)),
      arrangement_(checkpoint_, target, release),
      message_bytes_(message_bytes),
      shard_count_(shards.size()) {
  if (message_bytes < 1) fail("a message must be allowed at least one byte");
}

size_t Exchange::shard_of(const Fragment& fragment) { return RemoteBlob::place_of(fragment).first; }

std::vector<Message> Exchange::messages(size_t tensor) const {
  const OutputTensor& output = arrangement_.tensors().at(tensor);
  const Box whole = Box::whole(output.stored->shape);
  std::vector<Message> all;
  for (const Box& band : cut_into_bands(output, whole, message_bytes_)) {
    std::ranges::move(messages_into(output, band, whole, std::identity()), std::back_inserter(all));
  }
  return all;
}

std::vector<Message> Exchange::messages_into(const OutputTensor& output, const Box& band,
                                             const Box& frame, const Choice& choose) const {
  const Dims strides = row_major_strides(frame.shape);
  std::map<size_t, std::pair<Message, bool>> by_shard;  // With whether it casts or shifts.
  for (Piece piece : output.stored->pieces_in(band)) {
    if (piece.parameter == Piece::kPadding) continue;
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      piece.origin[axis] += band.origin[axis] - frame.origin[axis];
    }
    const std::array steps = {piece.stride(kExpert, strides), piece.stride(kRow, strides),
                              piece.stride(kColumn, strides)};
    for (int64_t expert = piece.region[kExpert].begin; expert < piece.region[kExpert].end();
         ++expert) {
      for (const Fragment& first : checkpoint_.source->fragments(piece.parameter, expert)) {
        if (intersect(first.piece.region[kRow], piece.region[kRow]).size <= 0) continue;
        const Fragment& fragment = choose(first);
        std::optional<Stride> stride = stride_between(
            fragment.piece, row_major_strides(fragment.values->box().shape), piece.region, steps);
        if (!stride) continue;
        stride->to += piece.offset(strides);
        const auto [shard, held_as] = RemoteBlob::place_of(fragment);
        auto& [message, computes] = by_shard[shard];
        message.shard = shard;
        const float shift = output.stored->shift - fragment.shift;
        message.direct.push_back({held_as, *stride, shift});
        computes |= fragment.values->dtype() != output.dtype || shift != 0;
      }
    }
  }
  std::vector<Message> all;
  for (auto& [shard, entry] : by_shard) {
    plan_transfer(entry.first, entry.second);
    all.push_back(std::move(entry.first));
  }
  return all;
}

std::vector<std::pair<size_t, size_t>> Exchange::replicated() const {
  const Source& source = *checkpoint_.source;
  std::set<std::pair<size_t, size_t>> places;
  for (const Fragment& replica : source.replicas()) {
    places.insert(RemoteBlob::place_of(replica));
    const Piece& piece = replica.piece;
    for (const Fragment& first : source.fragments(piece.parameter, piece.region[kExpert].begin)) {
      if (first.piece.region == piece.region) places.insert(RemoteBlob::place_of(first));
    }
  }
  return {places.begin(), places.end()};
}

}  // namespace reloom
