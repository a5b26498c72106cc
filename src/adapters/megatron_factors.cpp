#include "adapters/megatron_factors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <mutex>
#include <span>
#include <utility>

#include "base/checked.h"
#include "base/error.h"
#include "base/fork.h"
#include "source/flat.h"

namespace reloom {

class GatheredFactors::Reader {
 public:
  void bind(std::unique_ptr<const Source> source) {
    source_ = std::move(source);
    checked_ = std::make_unique<CheckedReader>(*source_);
    worker_.gatherer = Gatherer(*checked_);
  }

  // Nothing settles a factor's blob later, so each read checks all of the records that it touches.
  void read(size_t parameter, Range values, DType dtype, std::byte* to) {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    try {
      gather_flat(worker_, source_->model(), parameter, values, dtype, to);
      checked_->settle();
    } catch (const Error&) {
      failure_ = std::current_exception();
      throw;
    }
  }

 private:
  std::unique_ptr<const Source> source_;
  std::unique_ptr<CheckedReader> checked_;
  ForkSafeMutex mutex_;
  Worker worker_;
  std::exception_ptr failure_;
};

class GatheredFactors::Values final : public Blob {
 public:
  Values(std::string file, int64_t count, DType dtype, std::shared_ptr<Reader> reader,
         size_t parameter)
      : Blob(std::move(file), checked_mul(count, size_of(dtype))),
        dtype_(dtype),
        reader_(std::move(reader)),
        parameter_(parameter) {}

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    const int64_t each = size_of(dtype_);
    if (offset % each != 0 || std::ssize(out) % each != 0) {
      fail("internal error: {} was read from within a value", name());
    }
    reader_->read(parameter_, {offset / each, std::ssize(out) / each}, dtype_, out.data());
  }

  DType dtype_;
  std::shared_ptr<Reader> reader_;
  size_t parameter_;
};

namespace {

// In f32, as [expert, index, block, rank].
class FactorInBlocks final : public Blob {
 public:
  FactorInBlocks(Factor factor, int64_t blocks)
      : Blob(factor.blob->name(),
             volume({factor.experts, factor.length, blocks, factor.rank, size_of(DType::kF32)})),
        factor_(std::move(factor)),
        blocks_(blocks) {}

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    const int64_t length = factor_.length;
    std::vector<float> line(static_cast<size_t>(blocks_ * factor_.rank));
    const std::span<const std::byte> bytes = std::as_bytes(std::span(line));
    const int64_t end = ceil_div(offset + std::ssize(out), std::ssize(bytes));
    while (!out.empty()) {
      const int64_t first = offset / std::ssize(bytes);
      const int64_t expert = first / length;
      const Range indices{first % length, std::min(end - first, length - first % length)};
      const FactorBlock values(factor_, {expert, 1}, indices);
      for (int64_t index = indices.begin; index < indices.end(); ++index) {
        std::ranges::fill(line, 0.0F);
        float* own = line.data() + index / (length / blocks_) * factor_.rank;
        for (int64_t step = 0; step < factor_.rank; ++step) {
          own[step] = values.at(expert, index)[step * values.stride()];
        }
        const auto rest = bytes.subspan(static_cast<size_t>(offset % std::ssize(bytes)));
        const size_t count = std::min(rest.size(), out.size());
        std::memcpy(out.data(), rest.data(), count);
        out = out.subspan(count);
        offset += static_cast<int64_t>(count);
      }
    }
  }

  Factor factor_;
  int64_t blocks_;
};

Factor row_major_factor(std::string name, BlobPtr blob, DType dtype,
                        const std::array<int64_t, 3>& size) {
  return {.name = std::move(name),
          .blob = std::move(blob),
          .dtype = dtype,
          .experts = size[kExpert],
          .length = size[kRow],
          .rank = size[kColumn],
          .expert_step = size[kRow] * size[kColumn],
          .index_step = size[kColumn],
          .rank_step = 1};
}

}  // namespace

GatheredFactors::GatheredFactors(const Container& tensors)
    : tensors_(tensors), reader_(std::make_shared<Reader>()) {}

Factor GatheredFactors::add(const Leading& leading, const std::vector<Run>& runs) {
  const std::string& key = runs.front().key;
  const ContainerTensor& first = tensors_.at(key);
  Piece piece{.parameter = parameters_.size(), .region = {}, .origin = {}, .along = {}};
  const auto add_axis = [&](Axis axis, int64_t size) {
    piece.along[axis].axis = static_cast<int>(piece.origin.size());
    piece.origin.push_back(0);
    piece.region[axis].size = size;
  };
  if (leading.layer) piece.origin.push_back(*leading.layer);
  if (leading.experts) add_axis(kExpert, *leading.experts);
  add_axis(kRow, 0);
  if (piece.origin.size() < first.shape.size()) add_axis(kColumn, first.shape.back());

  Parameter& parameter = parameters_.emplace_back();
  const std::string name = leading.layer ? fmt::format("{}[{}]", key, *leading.layer) : key;
  parameter.name = fmt::format("{} from row {}", name, runs.front().position);
  parameter.per_expert = leading.experts.has_value();
  parameter.size = {piece.region[kExpert].size, 0, piece.region[kColumn].size};
  for (const Run& run : runs) {
    parameter.size[kRow] += run.indices.size;
    piece.region[kRow] = run.indices;
    piece.origin[static_cast<size_t>(piece.along[kRow].axis)] = run.position;
    StoredTensor& tensor = stored_[run.key];
    tensor.name = run.key;
    tensor.shape = tensors_.at(run.key).shape;
    tensor.stacked = leading.layer.has_value();
    tensor.pieces.push_back(piece);
  }
  parameter.shape = Dims(parameter.size);
  const BlobPtr blob =
      std::make_shared<Values>(first.chunks.front().blob->name(), volume(parameter.shape),
                               first.dtype, reader_, piece.parameter);
  return row_major_factor(name, blob, first.dtype, parameter.size);
}

void GatheredFactors::bind() && {
  Layout layout;
  Container used;
  layout.reserve(stored_.size());
  for (auto& [key, tensor] : stored_) {
    layout.push_back(std::move(tensor));
    used.emplace(key, tensors_.at(key));
  }
  auto model = std::make_shared<const Model>("adapter", Settings(), std::move(parameters_));
  reader_->bind(std::make_unique<Source>(std::move(model), std::move(layout), std::move(used)));
}

Factor transposed(Factor factor) {
  std::swap(factor.length, factor.rank);
  std::swap(factor.index_step, factor.rank_step);
  return factor;
}

Factor in_blocks(const Factor& factor, int64_t blocks) {
  if (factor.length % blocks != 0) {
    fail("tensor {} cannot have been shared equally among {} ranks", factor.name, blocks);
  }
  return row_major_factor(factor.name, std::make_shared<FactorInBlocks>(factor, blocks),
                          DType::kF32, {factor.experts, factor.length, factor.rank * blocks});
}

}  // namespace reloom
