#include "adapters/saved_values.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <tuple>
#include <utility>

#include "adapters/change_index.h"
#include "adapters/merged_source.h"
#include "kernels/kernels.h"
#include "source/flat.h"

namespace reloom {

std::shared_ptr<const Source> saved_values(const LoneAdapter& adapter) {
  Changes replacing;
  replacing.replacements = adapter.fitted.changes.replacements;
  return merged_source(adapter.fitted.base.source, replacing);
}

ValueReader::ValueReader(std::shared_ptr<const Source> source)
    : source_(std::move(source)), reader_(*source_), worker_{Gatherer(reader_)} {}

bool ValueReader::has(const Parameter& parameter) const {
  const std::optional<size_t> own = source_->model().find(parameter.name);
  return own && source_->model()[*own].size == parameter.size;
}

std::vector<double> ValueReader::read(const std::string& name, Range values, DType dtype) {
  const size_t parameter = source_->model().index(name);
  if (is_opaque(*source_, parameter)) dtype = reading_dtype(*source_, parameter);
  const auto size = static_cast<size_t>(size_of(dtype));
  const auto count = static_cast<size_t>(values.size);
  std::vector<std::byte> bytes(count * size);
  gather_flat(worker_, source_->model(), parameter, values, dtype, bytes.data());
  if (!is_weight_dtype(dtype)) {
    std::vector<double> numbers(count);
    for (size_t i = 0; i < count; ++i) {
      int64_t number = 0;
      std::memcpy(&number, bytes.data() + i * size, size);
      numbers[i] = static_cast<double>(number);
    }
    return numbers;
  }
  std::vector<float> floats(count);
  const SourceLines in{plain_encoding(dtype), {{bytes.data()}}, {}, 1, values.size};
  // Widening cannot overflow.
  std::ignore =
      convert_lines(in, DType::kF32, {{std::as_writable_bytes(std::span(floats)).data()}});
  return {floats.begin(), floats.end()};
}

bool equals_base(const LoneAdapter& adapter, const Replacement& replacement) {
  const Model& model = adapter.model();
  const std::optional<Checkpoint> base = adapter.base_weights();
  if (!base) return is_copy_of_base(replacement);
  ValueReader ours(saved_values(adapter));
  ValueReader theirs(base->source);
  // A trainer may have held the base in fewer bits than it is saved with.
  const DType dtype =
      is_weight_dtype(replacement.values.dtype) ? replacement.values.dtype : DType::kF32;
  for (const Piece& piece : replacement.place.pieces) {
    const Parameter& parameter = model[piece.parameter];
    Parameter original = parameter;
    if (original.name == "head" && base->model().is_tied()) original.name = "embedding";
    if (!theirs.has(original)) return false;
    const int64_t each = parameter.size[kRow] * parameter.size[kColumn];
    const Range experts = piece.region[kExpert];
    for (int64_t at = experts.begin * each; at < experts.end() * each; at += kMiB) {
      const Range values{at, std::min(kMiB, experts.end() * each - at)};
      if (ours.read(parameter.name, values, dtype) != theirs.read(original.name, values, dtype)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace reloom
