#include "verify/misreading.h"

#include "layouts/resolver.h"
#include "models/module.h"
#include "verify/causes.h"
#include "verify/section_orders.h"

namespace reloom {
namespace {

struct NamedRows {
  Rows rows;
  std::string name;
};

int64_t count_rows(const Rows& rows) {
  int64_t count = 0;
  for (const RowRun& run : rows) count += run.rows.size;
  return count;
}

Element element_at(const Rows& rows, int64_t row, int64_t column) {
  for (const RowRun& run : rows) {
    const int64_t distance = row - run.position;
    if (distance >= 0 && distance < run.rows.size * run.step && distance % run.step == 0) {
      return {run.parameter, run.rows.begin + distance / run.step, column};
    }
  }
  fail("internal error: a misreading has a gap at row {}", row);
}

Misreading reordered(const NamedRows& taken, const NamedRows& actual,
                     std::vector<std::string_view> causes) {
  return {{taken.rows},
          {actual.rows},
          nullptr,
          std::move(causes),
          fmt::format("{} taken for {}", actual.name, taken.name)};
}

// Converters transpose in either direction, and a matrix that is not square then has its memory
// read with the old shape.
void add_transposed(Misreading misreading, std::vector<Misreading>& all) {
  misreading.causes.insert(misreading.causes.begin(), cause::kTransposed);
  for (const bool taken_transposed : {false, true}) {
    misreading.taken.transposed = taken_transposed;
    misreading.actual.transposed = !taken_transposed;
    all.push_back(misreading);
  }
}

void add_packing(Misreading misreading, const WordOrder& order, std::vector<Misreading>& all) {
  misreading.causes.push_back(order.cause);
  misreading.packing = &order;
  if (misreading.detail.empty()) misreading.detail = order.detail;
  all.push_back(std::move(misreading));
}

void add_gate_up(const Model& model, size_t gate, size_t up, std::vector<Misreading>& all) {
  const NamedRows halves{concatenated(model, {gate, up}), "gate and up in halves"};
  const NamedRows pairs{alternating(model, gate, up), "gate and up alternating"};
  const NamedRows up_halves{concatenated(model, {up, gate}), "up and gate in halves"};
  const NamedRows up_pairs{alternating(model, up, gate), "up and gate alternating"};
  const std::vector both = {cause::kGateUpInterleave, cause::kGateUpSwapped};
  std::vector<Misreading> common = {
      {{halves.rows}, {up_halves.rows}, nullptr, {cause::kGateUpSwapped}},
      {{pairs.rows}, {up_pairs.rows}, nullptr, {cause::kGateUpSwapped}},
      reordered(halves, pairs, {cause::kGateUpInterleave}),
      reordered(pairs, halves, {cause::kGateUpInterleave}),
      reordered(halves, up_pairs, both),
      reordered(up_pairs, halves, both),
      reordered(pairs, up_halves, both),
      reordered(up_halves, pairs, both),
  };
  all.insert(all.end(), common.begin(), common.end());
  add_transposed({{halves.rows}, {halves.rows}}, all);
  add_transposed({{pairs.rows}, {pairs.rows}}, all);

  // Ranks' shares joined as they are, and the blocks of 32 that some fused kernels want.
  const int64_t width = model[gate].size[kRow];
  for (const int64_t groups :
       {int64_t{2}, int64_t{4}, int64_t{8}, width % 32 == 0 ? width / 32 : 0}) {
    if (groups < 2 || width % groups != 0) continue;
    const NamedRows blocks{grouped(model, {gate, up}, groups),
                           fmt::format("gate and up in blocks of {} rows", width / groups)};
    all.push_back(reordered(halves, blocks, {cause::kGateUpInterleave}));
    all.push_back(reordered(blocks, halves, {cause::kGateUpInterleave}));
  }
  for (const Misreading& misreading : common) {
    add_transposed(misreading, all);
    add_packing(misreading, word_orders().front(), all);
  }
}

// Within each head, rotary pairs side by side, as in Meta's files.
Rows rotary_pairs(const Model& model, size_t index) {
  const auto [head, first, count] = model[index].rotated;
  const int64_t half = count / 2;
  Rows rows;
  for (int64_t start = 0; start < model[index].size[kRow]; start += head) {
    const int64_t turned = start + first;
    const int64_t rest = first > 0 ? start : start + count;
    rows.push_back({index, {turned, half}, turned, 2});
    rows.push_back({index, {turned + half, half}, turned + 1, 2});
    if (head > count) rows.push_back({index, {rest, head - count}, rest});
  }
  return rows;
}

void add_qkv_orders(const NamedRows& a, const NamedRows& b, std::vector<Misreading>& all) {
  all.push_back(reordered(a, b, {cause::kQkvOrder}));
  all.push_back(reordered(b, a, {cause::kQkvOrder}));
}

void add_rotary(const Model& model, size_t parameter, std::vector<Misreading>& all) {
  if (model[parameter].rotated.count == 0) return;
  add_qkv_orders({concatenated(model, {parameter}), "rotary halves"},
                 {rotary_pairs(model, parameter), "rotary pairs side by side"}, all);
}

void add_qkv(const Model& model, size_t q, size_t k, size_t v, int64_t kv_heads,
             std::vector<Misreading>& all) {
  const auto both_ways = [&](const NamedRows& a, const NamedRows& b) { add_qkv_orders(a, b, all); };
  const NamedRows plain{concatenated(model, {q, k, v}), "q, k, v"};
  both_ways(plain, {concatenated(model, {q, v, k}), "q, v, k"});
  const NamedRows by_head{grouped(model, {q, k, v}, kv_heads), "q, k, v for each KV head"};
  both_ways(plain, by_head);
  for (const int64_t ranks : {2, 4, 8}) {
    if (ranks >= kv_heads || kv_heads % ranks != 0) continue;
    const NamedRows by_rank{grouped(model, {q, k, v}, ranks),
                            fmt::format("q, k, v for each of {} ranks", ranks)};
    both_ways(plain, by_rank);
    both_ways(by_head, by_rank);
  }
  both_ways(plain, {concatenated(model, {k, q, v}), "k, q, v"});
  both_ways(plain, {concatenated(model, {k, v, q}), "k, v, q"});
  both_ways(plain, {concatenated(model, {v, q, k}), "v, q, k"});
  both_ways(plain, {concatenated(model, {v, k, q}), "v, k, q"});
  add_rotary(model, q, all);
  add_rotary(model, k, all);
  add_transposed({{plain.rows}, {plain.rows}}, all);
  add_transposed({{by_head.rows}, {by_head.rows}}, all);
}

Place megatron_row_of(const Model& model, size_t parameter) {
  const auto placed = placed_with(model, parameter, {model[parameter].module->megatron});
  return placed ? placed->place : Place{};
}

}  // namespace

std::span<const WordOrder> word_orders() {
  static const std::vector<WordOrder> all = {
      {{1, 0}, cause::kNibbleOrder, "each two codes exchanged"},
      {{3, 2, 1, 0}, cause::kPackingOrder, "each four codes in reverse"},
      {{7, 6, 5, 4, 3, 2, 1, 0}, cause::kPackingOrder, "the codes of each word in reverse"},
      {{6, 7, 4, 5, 2, 3, 0, 1}, cause::kPackingOrder, "the bytes of each word in reverse"},
      {{0, 4, 1, 5, 2, 6, 3, 7}, cause::kPackingOrder, "AWQ's order of codes for the plain one"},
      {{0, 2, 4, 6, 1, 3, 5, 7}, cause::kPackingOrder, "the plain order of codes for AWQ's"}};
  return all;
}

bool Misreading::covers(size_t parameter) const {
  return std::ranges::find(actual.rows, parameter, &RowRun::parameter) != actual.rows.end();
}

std::vector<Element> misplace(const Model& model, const Misreading& misreading,
                              std::span<const Element> right) {
  const auto& [taken, actual, packing, causes, detail] = misreading;
  const size_t parameter = right.front().parameter;
  const int64_t rows = count_rows(actual.rows);
  const int64_t columns = model[parameter].size[kColumn];
  std::vector<Element> moved(right.size());
  for (const RowRun& run : actual.rows) {
    if (run.parameter != parameter) continue;
    auto element = std::ranges::lower_bound(right, run.rows.begin, {}, &Element::row);
    for (; element != right.end() && element->row < run.rows.end(); ++element) {
      const int64_t row = run.position + (element->row - run.rows.begin) * run.step;
      const int64_t flat =
          actual.transposed ? element->column * rows + row : row * columns + element->column;
      int64_t column = taken.transposed ? flat / rows : flat % columns;
      if (packing != nullptr && columns % std::ssize(packing->places) == 0) {
        const int64_t place = column % std::ssize(packing->places);
        column += packing->places[static_cast<size_t>(place)] - place;
      }
      moved[static_cast<size_t>(element - right.begin())] =
          element_at(taken.rows, taken.transposed ? flat % rows : flat / columns, column);
    }
  }
  return moved;
}

Misreading no_misreading(const Model& model, const std::vector<size_t>& parts, bool interleaved) {
  const Rows stored = interleaved && parts.size() == 2 ? alternating(model, parts[0], parts[1])
                                                       : concatenated(model, parts);
  return {{stored}, {stored}};
}

std::vector<Misreading> known_misreadings(const Model& model, const std::vector<size_t>& parts,
                                          bool interleaved) {
  std::vector<Misreading> all = {no_misreading(model, parts, interleaved)};
  for (const size_t parameter : parts) {
    const Rows alone = concatenated(model, {parameter});
    add_transposed({{alone}, {alone}}, all);
    for (const WordOrder& order : word_orders()) add_packing({{alone}, {alone}}, order, all);
  }
  if (parts.size() == 1) {
    add_rotary(model, parts[0], all);
    return all;
  }
  const Place place = megatron_row_of(model, parts[0]);
  const bool is_qkv = place.groups != nullptr && place.sections.empty();
  if (is_qkv && parts.size() == 2) {  // The keys are the values too.
    for (const size_t part : parts) add_rotary(model, part, all);
  } else if (is_qkv) {
    // Any gate stands between q and k.
    add_qkv(model, parts[0], parts.end()[-2], parts.back(), model.settings()[*place.groups], all);
    if (parts.size() == 3) return all;
  }
  if (second_of_pair(model, parts[0])) {
    add_gate_up(model, parts[0], parts[1], all);
    return all;
  }
  const auto others =
      section_misreadings(model, parts, is_qkv ? cause::kQkvOrder : cause::kSectionOrder);
  all.insert(all.end(), others.begin(), others.end());
  return all;
}

Misreading permuted_rows(const Model& model, size_t parameter, const std::vector<int64_t>& places) {
  Misreading misreading{{concatenated(model, {parameter})}, {}, nullptr, {cause::kExpertsPermuted}};
  for (int64_t row = 0; const int64_t place : places) {
    misreading.actual.rows.push_back({parameter, {row++, 1}, place});
  }
  return misreading;
}

}  // namespace reloom
