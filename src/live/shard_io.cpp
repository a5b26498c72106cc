#include "live/shard_io.h"

#include <algorithm>

#include "base/buffer.h"
#include "kernels/reductions.h"
#include "layouts/mtp.h"
#include "models/comparing.h"
#include "models/config.h"
#include "plan/executor.h"

namespace reloom {
namespace {

// A source may lack a copy, such as a multi-token prediction layer's of the embedding.
size_t index_in(const Source& source, const Model& model, const Parameter& parameter) {
  const bool lacks = parameter.original && !source.model().find(parameter.name);
  return source.model().index(lacks ? model[*parameter.original].name : parameter.name);
}

void require_castable(const Source& source, const StoredTensor& tensor, DType held) {
  for (const Piece& piece : tensor.pieces) {
    const DType stored = source.storage(piece.parameter).origin.dtype;
    if (stored == held || (is_weight_dtype(stored) && is_weight_dtype(held))) continue;
    fail("{} is {} in the model, but {} in the checkpoint, and only weights are cast", tensor.name,
         name_of(held), name_of(stored));
  }
}

}  // namespace

ShardLoader::ShardLoader(std::shared_ptr<const Source> source, const Model& model, Shard shard)
    : source_(std::move(source)), shard_(std::move(shard)), reader_(*source_) {
  source_->require_flawless();
  if (source_->model().is_carried() != model.is_carried()) {
    fail("the checkpoint is of another model: its {} is carried, and the config's {} is not",
         source_->model().model_type(), model.model_type());
  }
  // Equal settings give parameters of equal sizes.
  for (const auto& [setting, theirs, ours] :
       compare_settings(source_->model().settings(), model.settings())) {
    fail("the checkpoint is of another model: '{}' is {} there, but {} in the config", setting,
         theirs, ours);
  }
  const Model& stored_model = source_->model();
  if (const int64_t count = stored_model.layers(Tower::kMtp); count < model.layers(Tower::kMtp)) {
    fail(
        "the model has {} {} layers, but the checkpoint has {}. To take a base model's, open the "
        "checkpoint with that model's folder as its config; or build the model without them",
        model.layers(Tower::kMtp), kMtpRule, count);
  }
  for (size_t i = 0; i < shard_.layout.size(); ++i) {
    StoredTensor& stored = shard_.layout[i];
    if (!shard_.filled.empty()) stored.pieces = shard_.filled[i].pieces;
    for (Piece& piece : stored.pieces) {
      if (piece.parameter == Piece::kPadding) continue;
      piece.parameter = index_in(*source_, model, model[piece.parameter]);
    }
    const DType held = shard_.dtypes[i];
    if (model.is_carried()) {
      require_castable(*source_, stored, held);
      continue;
    }
    const bool needs_f32 = std::ranges::any_of(stored.pieces, [&](const Piece& piece) {
      if (piece.parameter == Piece::kPadding) return false;
      // Trainers hold a router's matrix in the dtype of the others.
      const Parameter& parameter = stored_model[piece.parameter];
      return parameter.keep_f32 && !parameter.is_matrix() && parameter.use != Use::kNorm;
    });
    if (needs_f32 && held != DType::kF32 &&
        held != plain_output_tensor(*source_, stored, std::nullopt).dtype) {
      fail("{} is {} in the model, and rounding it changes which experts are chosen; make it f32",
           stored.name, name_of(held));
    }
  }
}

void ShardLoader::read(size_t tensor, std::span<std::byte> out, Runner& runner) {
  const StoredTensor& stored = shard_.layout.at(tensor);
  const OutputTensor output = plain_output_tensor(*source_, stored, shard_.dtypes[tensor]);
  if (std::ssize(out) != output.bytes(stored.shape)) {
    fail("tensor {} has {} bytes, but the plan needs {}", stored.name, out.size(),
         output.bytes(stored.shape));
  }
  if (!out.empty()) read_tensor(reader_, output, out.data(), runner);
}

std::vector<ShardPart> parts_of(const Model& model, const StoredTensor& tensor) {
  std::vector<ShardPart> parts;
  for (const Piece& piece : tensor.pieces) {
    if (piece.parameter == Piece::kPadding) continue;
    const auto& size = model[piece.parameter].size;
    Region region = piece.region;
    for (int64_t expert = piece.region[kExpert].begin; expert < piece.region[kExpert].end();
         ++expert) {
      region[kExpert] = {expert, 1};
      if (auto stride = stride_between(piece, row_major_strides(tensor.shape), region,
                                       {0, size[kColumn], 1})) {
        stride->to +=
            (expert * size[kRow] + region[kRow].begin) * size[kColumn] + region[kColumn].begin;
        parts.push_back({piece.parameter, region, *stride, -tensor.shift,
                         model[piece.parameter].use == Use::kIndices});
      }
    }
  }
  return parts;
}

std::uint64_t digest_part(const ShardPart& part, const FlatBuffer& tensor) {
  constexpr int64_t kBandValues = 32 * kKiB;
  const DType dtype = is_weight_dtype(tensor.dtype) || part.indices ? DType::kF32 : tensor.dtype;
  const int64_t size = size_of(dtype);
  const Stride& whole = part.stride;
  const int64_t most_lines = ceil_div(kBandValues, whole.length);
  Buffer buffer;
  std::uint64_t digest = 0;
  for (int64_t first = 0; first < whole.lines; first += most_lines) {
    const int64_t lines = std::min(most_lines, whole.lines - first);
    const int64_t bytes = lines * whole.length * size;
    const FlatBuffer band{{buffer.reserve(bytes), static_cast<size_t>(bytes)}, dtype};
    const Copy copy{0,
                    {whole.from + first * whole.from_line, 0, lines, whole.length, whole.from_line,
                     whole.from_step, whole.length, 1},
                    part.shift};
    run_copies({&copy, 1}, {&tensor, 1}, band);
    for (int64_t line = 0; line < lines; ++line) {
      const auto index = static_cast<std::uint64_t>(whole.to + (first + line) * whole.to_line);
      const auto step = static_cast<std::uint64_t>(whole.to_step);
      const auto [even, odd] =
          hash_values({band.bytes.data() + line * whole.length * size, whole.length, dtype},
                      {{index, index + step}, 2 * step});
      digest += even + odd;
    }
  }
  return digest;
}

}  // namespace reloom
