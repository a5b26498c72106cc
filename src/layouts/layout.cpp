#include "layouts/layout.h"

#include "base/text.h"
#include "codecs/codec.h"
#include "models/modules/attention.h"
#include "tensor/tiling.h"

namespace reloom {
namespace {

Lattice stored_lattice(const Piece& piece) {
  Lattice lattice{piece.origin, piece.origin, piece.origin};
  for (size_t stored = 0; stored < piece.origin.size(); ++stored) {
    lattice.count[stored] = lattice.step[stored] = 1;
  }
  for (const Axis axis : kAxes) {
    if (piece.along[axis].axis == Along::kNowhere) continue;
    const auto stored = static_cast<size_t>(piece.along[axis].axis);
    lattice.count[stored] = piece.region[axis].size;
    lattice.step[stored] = piece.along[axis].step;
  }
  return lattice;
}

void check_tiling(std::string_view name, const Dims& shape, std::span<const Lattice> lattices) {
  for (const Lattice& lattice : lattices) {
    Box bounds{lattice.origin, lattice.count};
    for (size_t axis = 0; axis < bounds.shape.size(); ++axis) {
      bounds.shape[axis] = (lattice.count[axis] - 1) * lattice.step[axis] + 1;
    }
    if (!bounds.lies_in(shape)) fail("internal error: the layout reaches outside {}", name);
  }
  if (const auto fault = find_tiling_fault(shape, lattices)) {
    fail("internal error: the layout places {}{} {} times", name, to_string(fault->position),
         fault->times);
  }
}

}  // namespace

std::vector<std::string> StoredTensor::keys() const {
  if (!codec) return {name};
  std::vector<std::string> names;
  names.reserve(codec->planes.size());
  while (names.size() < codec->planes.size())
    names.push_back(codec->plane_name(names.size(), name));
  return names;
}

void StoredTensor::check_codec() const {
  if (shift != 0) fail("tensor {} is stored with a shift, so it cannot be {}", name, codec->name);
  codec->check_shape(name, shape);
}

std::vector<Piece> StoredTensor::pieces_in(const Box& box) const {
  std::span<const Piece> candidates = pieces;
  if (stacked) {
    const auto from_layer = [&](int64_t layer) {
      return std::ranges::lower_bound(pieces, layer, {},
                                      [](const Piece& p) { return p.origin[0]; });
    };
    candidates = {from_layer(box.origin[0]), from_layer(box.origin[0] + box.shape[0])};
  }
  std::vector<Piece> parts;
  for (const Piece& piece : candidates) {
    if (const auto part = piece.clip(box)) parts.push_back(*part);
  }
  return parts;
}

void check_layout(const Model& model, const Layout& layout) {
  std::vector<std::vector<Lattice>> regions(model.parameters().size());
  std::vector<Lattice> places;
  const bool keys_as_values = model.settings()[kKeysAsValues];
  for (const StoredTensor& tensor : layout) {
    places.clear();
    for (const Piece& piece : tensor.pieces) {
      places.push_back(stored_lattice(piece));
      if (piece.parameter == Piece::kPadding || tensor.replica) continue;
      const auto& [experts, rows, columns] = piece.region;
      // Keys that are values too may come again, right after themselves.
      const bool again = keys_as_values && &piece != tensor.pieces.data() &&
                         (&piece - 1)->parameter == piece.parameter &&
                         (&piece - 1)->region == piece.region;
      if (again) continue;
      regions[piece.parameter].push_back({{experts.begin, rows.begin, columns.begin},
                                          {experts.size, rows.size, columns.size},
                                          {1, 1, 1}});
    }
    check_tiling(tensor.name, tensor.shape, places);
  }
  const bool without_mtp = omits_mtp(model, layout);
  for (size_t index = 0; index < regions.size(); ++index) {
    if (without_mtp && model[index].is_mtp()) continue;
    check_tiling(model[index].name, Dims(model[index].size), regions[index]);
  }
}

bool omits_mtp(const Model& model, const Layout& layout) {
  const auto holds_mtp = [&](const StoredTensor& tensor) {
    return std::ranges::any_of(tensor.pieces, [&](const Piece& piece) {
      return piece.parameter != Piece::kPadding && model[piece.parameter].is_mtp();
    });
  };
  return model.layers(Tower::kMtp) > 0 && std::ranges::none_of(layout, holds_mtp);
}

Rows concatenated(const Model& model, const std::vector<size_t>& parameters) {
  return grouped(model, parameters, 1);
}

Rows grouped(const Model& model, const std::vector<size_t>& parameters, int64_t groups) {
  Rows rows;
  int64_t position = 0;
  for (int64_t group = 0; group < groups; ++group) {
    for (const size_t index : parameters) {
      const int64_t size = model[index].size[kRow] / groups;
      rows.push_back({index, {group * size, size}, position});
      position += size;
    }
  }
  return rows;
}

Rows alternating(const Model& model, size_t even, size_t odd) {
  Rows rows = concatenated(model, {even, odd});
  rows[0].step = rows[1].step = 2;
  rows[1].position = 1;
  return rows;
}

void pad_rows(StoredTensor& tensor, int64_t rows) {
  if (rows <= tensor.shape[0]) return;
  Piece padding = tensor.pieces.front();
  padding.parameter = Piece::kPadding;
  padding.origin[0] = tensor.shape[0];
  padding.region[kRow].size = rows - tensor.shape[0];
  tensor.pieces.push_back(padding);
  tensor.shape[0] = rows;
}

std::string name_faults(std::span<const std::string> missing,
                        std::span<const std::string> unknown) {
  std::vector<std::string> faults;
  for (const auto& [what, names] : {std::pair{"missing", missing}, {"unknown", unknown}}) {
    if (names.empty()) continue;
    faults.push_back(
        fmt::format("{} tensor{} {}", what, names.size() > 1 ? "s" : "", list_some(names)));
  }
  return join(faults, "; ");
}

StoredTensor join_rows(const Model& model, std::string name, const Rows& rows,
                       const TensorForm& form) {
  const Parameter& first = model[rows.front().parameter];
  std::array<int64_t, 3> size = first.size;
  size[kRow] = 0;
  for (const RowRun& run : rows) size[kRow] += run.rows.size;

  StoredTensor tensor{.name = std::move(name), .shape = {}, .pieces = {}};
  Piece piece{.region = first.whole(), .origin = {}, .along = {}};
  const auto add_axis = [&](Axis axis) {
    piece.along[axis].axis = static_cast<int>(tensor.shape.size());
    piece.origin.push_back(0);
    tensor.shape.push_back(size[axis]);
  };
  if (form.expert) piece.region[kExpert] = {*form.expert, 1};
  if (first.per_expert && !form.expert) add_axis(kExpert);
  const size_t leading = std::min<size_t>(first.per_expert ? 2 : 1, first.shape.size());
  const std::span columns(first.shape.begin() + leading, first.shape.end());
  if (first.shape.empty()) tensor.declared = Dims();
  if (!columns.empty() && form.transposed) add_axis(kColumn);
  add_axis(kRow);
  if (columns.size() > 1 && !form.transposed) {
    tensor.declared = tensor.shape;
    for (const int64_t length : columns) tensor.declared->push_back(length);
  }
  if (!columns.empty() && !form.transposed) add_axis(kColumn);

  for (const RowRun& run : rows) {
    piece.parameter = run.parameter;
    piece.region[kRow] = run.rows;
    piece.origin[static_cast<size_t>(piece.along[kRow].axis)] = run.position;
    piece.along[kRow].step = run.step;
    tensor.pieces.push_back(piece);
  }
  return tensor;
}

}  // namespace reloom
