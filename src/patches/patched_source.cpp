#include "patches/patched_source.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "layouts/carried.h"
#include "patches/series_forms.h"

namespace reloom {
namespace {

// Lines of a series, and where they lie in a blob.
struct PlacedLines {
  size_t series = 0;
  int64_t from = 0;
  int64_t to = 0;
  int64_t line_bytes = 0;
  int64_t count = 1;
  int64_t stride = 0;  // In the blob. It is at least a line.
};

class PatchedBlob final : public Blob {
 public:
  // The lines tile it.
  PatchedBlob(std::shared_ptr<PatchedPages> pages, int64_t size, std::vector<PlacedLines> lines)
      : Blob(pages->name(), size), pages_(std::move(pages)), lines_(std::move(lines)) {}

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    const Range wanted{offset, std::ssize(out)};
    for (const auto& [series, from, to, line_bytes, count, stride] : lines_) {
      for (int64_t line = std::max<int64_t>(offset - to, 0) / stride;
           line < count && to + line * stride < wanted.end(); ++line) {
        const Range whole{to + line * stride, line_bytes};
        const Range part = intersect(whole, wanted);
        if (part.size <= 0) continue;
        pages_->read(
            series, from + line * line_bytes + part.begin - whole.begin,
            out.subspan(static_cast<size_t>(part.begin - offset), static_cast<size_t>(part.size)));
      }
    }
  }

  std::shared_ptr<PatchedPages> pages_;
  std::vector<PlacedLines> lines_;
};

BlobPtr series_blob(const std::shared_ptr<PatchedPages>& pages, size_t series) {
  const int64_t size = pages->catalog().series[series].bytes;
  return std::make_shared<PatchedBlob>(pages, size,
                                       std::vector<PlacedLines>{{series, 0, 0, size, 1, size}});
}

ContainerTensor view_of(BlobPtr blob, int64_t offset, DType dtype, const Dims& shape) {
  const int64_t length = volume(shape) * size_of(dtype);
  return {dtype, shape, {{Box::whole(shape), std::move(blob), offset, length}}};
}

// Whether its bytes are a run of its parameter's series.
bool is_whole_matrices(const Model& model, const StoredTensor& tensor) {
  const Piece& piece = tensor.pieces.front();
  if (tensor.pieces.size() != 1 || piece.parameter == Piece::kPadding) return false;
  const int64_t rows = model[piece.parameter].size[kRow];
  const int64_t columns = model[piece.parameter].size[kColumn];
  const std::array<int64_t, 3> wanted = {rows * columns, columns, 1};
  const Dims strides = row_major_strides(tensor.shape);
  return piece.region[kRow].size == rows && piece.region[kColumn].size == columns &&
         volume(tensor.shape) == piece.region[kExpert].size * rows * columns &&
         std::ranges::all_of(kAxes, [&](Axis axis) {
           return piece.region[axis].size == 1 || piece.stride(axis, strides) == wanted[axis];
         });
}

class Rebuilder {
 public:
  Rebuilder(std::shared_ptr<PatchedPages> pages, const Source& base)
      : pages_(std::move(pages)), base_(base), values_(base.model().parameters().size()) {
    for (size_t series = 0; series < pages_->catalog().series.size(); ++series) {
      const std::optional<HeldSeries>& held = pages_->held(series);
      if (!held) continue;
      if (held->kind == Series::Kind::kValues) {
        values_[held->parameter] = {series_blob(pages_, series), held->dtype};
      } else if (held->kind == Series::Kind::kCells) {
        cells_[{held->parameter, held->plane}] = series;
      } else if (held->kind == Series::Kind::kPlane) {
        planes_[{held->coded, held->plane}] = series;
      }
    }
  }

  std::shared_ptr<const Source> build(std::shared_ptr<const Model> model) && {
    const bool quantized = pages_->catalog().is_quantized();
    std::map<const StoredTensor*, const CodedTensor*> coded;
    for (size_t index = 0; const Parameter& parameter : model->parameters()) {
      const bool has_codes = quantized && is_quantized(base_, index);
      if (!values_[index].blob && parameter.original && !has_codes) {
        values_[index] = values_[*parameter.original];
      }
      for (const CodedTensor* each : coded_tensors(base_, index++)) coded[each->stored] = each;
    }
    for (const StoredTensor& tensor : base_.layout()) {
      if (volume(tensor.shape) == 0 || is_whole_matrices(*model, tensor)) continue;
      for (const Piece& piece : tensor.pieces) {
        if (piece.parameter != Piece::kPadding) values_[piece.parameter].rearranged = true;
      }
    }
    for (const StoredTensor& tensor : base_.layout()) {
      const size_t first = tensor.pieces.front().parameter;
      if (volume(tensor.shape) == 0) {
        container_.insert(*base_.container().find(tensor.name));
        layout_.push_back(tensor);
      } else if (first != Piece::kPadding && values_[first].blob) {
        if (!values_[first].rearranged) add_values(tensor);
      } else if (const auto found = coded.find(&tensor); found != coded.end()) {
        add_planes(*found->second);
      }
    }
    for (size_t index = 0; index < values_.size(); ++index) {
      if (!values_[index].blob || !values_[index].rearranged) continue;
      std::string name = (*model)[index].name + " (patched)";
      add_values(model->is_carried()
                     ? carried_tensor(*model, index, std::move(name))
                     : join_rows(*model, std::move(name), concatenated(*model, {index})));
    }
    return in_context(pages_->name(), [&] {
      return std::make_shared<Source>(std::move(model), std::move(layout_), std::move(container_),
                                      base_.is_tolerant());
    });
  }

 private:
  struct PatchedValues {
    BlobPtr blob;  // Null if its codes are patched.
    DType dtype = DType::kBF16;
    bool rearranged = false;  // Its tensors are not runs of its series.
  };

  void add_values(StoredTensor tensor) {
    const Piece& piece = tensor.pieces.front();
    const PatchedValues& values = values_[piece.parameter];
    const int64_t matrix_bytes = values.blob->size() / base_.model()[piece.parameter].size[kExpert];
    container_[tensor.name] = view_of(values.blob, piece.region[kExpert].begin * matrix_bytes,
                                      values.dtype, tensor.declared.value_or(tensor.shape));
    tensor.codec = nullptr;
    tensor.shift = 0;
    layout_.push_back(std::move(tensor));
  }

  void add_planes(const CodedTensor& coded) {
    for (size_t plane = 0; const std::string& key : coded.stored->keys()) {
      const ContainerTensor& own = base_.container().find(key)->second;
      const auto stored = planes_.find({&coded, plane});
      const BlobPtr blob =
          stored != planes_.end()
              ? series_blob(pages_, stored->second)
              : std::make_shared<PatchedBlob>(pages_, volume(own.shape) * size_of(own.dtype),
                                              lines_of_cells(coded, plane));
      container_[key] = view_of(blob, 0, own.dtype, own.shape);
      ++plane;
    }
    layout_.push_back(*coded.stored);
  }

  [[nodiscard]] std::vector<PlacedLines> lines_of_cells(const CodedTensor& coded,
                                                        size_t plane) const {
    const Grid& grid = coded.planes[plane].grid;
    const int64_t line = grid.line_bytes();
    std::vector<PlacedLines> all;
    for (const Piece& piece : coded.stored->pieces) {
      const auto series = cells_.find({piece.parameter, plane});
      if (series == cells_.end()) {
        fail("the patch {} lacks the codes or scales of {}", pages_->name(), coded.stored->name);
      }
      const int64_t matrix_lines =
          ceil_div(base_.model()[piece.parameter].size[kRow], grid.block.rows);
      const int64_t count = ceil_div(piece.region[kRow].size, grid.block.rows);
      const int64_t step = piece.along[kRow].step;
      Region region = piece.region;
      for (int64_t expert = region[kExpert].begin; expert < piece.region[kExpert].end(); ++expert) {
        region[kExpert] = {expert, 1};
        const int64_t from = (expert * matrix_lines + region[kRow].begin / grid.block.rows) * line;
        const int64_t to =
            grid.offset(coded.stored->shape, piece.within(region).value_or(piece).origin);
        all.push_back(step == 1
                          ? PlacedLines{series->second, from, to, count * line, 1, count * line}
                          : PlacedLines{series->second, from, to, line, count, step * line});
      }
    }
    return all;
  }

  std::shared_ptr<PatchedPages> pages_;
  const Source& base_;
  std::vector<PatchedValues> values_;                               // By parameter.
  std::map<std::pair<size_t, size_t>, size_t> cells_;               // By parameter and plane.
  std::map<std::pair<const CodedTensor*, size_t>, size_t> planes_;  // By tensor and plane.
  Layout layout_;
  Container container_;
};

}  // namespace

std::shared_ptr<const Source> patched_source(const std::shared_ptr<PatchedPages>& pages,
                                             const Source& base,
                                             std::shared_ptr<const Model> model) {
  return Rebuilder(pages, base).build(std::move(model));
}

Container patched_calibration(const std::shared_ptr<PatchedPages>& pages, const Container& base) {
  Container scales;
  for (size_t series = 0; series < pages->catalog().series.size(); ++series) {
    const std::optional<HeldSeries>& held = pages->held(series);
    if (!held || held->kind != Series::Kind::kCalibration) continue;
    const auto& [name, own] = *base.find(pages->catalog().series[series].name);
    scales[name] = view_of(series_blob(pages, series), 0, held->dtype, own.shape);
  }
  return scales;
}

}  // namespace reloom
