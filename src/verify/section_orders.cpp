#include "verify/section_orders.h"

#include <map>
#include <set>

#include "base/text.h"
#include "layouts/resolver.h"
#include "models/family.h"

namespace reloom {
namespace {

using Parts = std::vector<size_t>;

std::string names_of(const Model& model, const Parts& parts) {
  std::vector<std::string> names;
  for (const size_t part : parts) {
    std::string_view name = model[part].local_name();
    if (model[part].bias) name = name.substr(0, name.rfind('.'));
    names.emplace_back(name.substr(name.rfind('.') + 1));
  }
  return join(names, ", ");
}

// Each set of these parts that some stack joins, and the numbers of groups that it may be cut into.
std::map<Parts, std::set<int64_t>> joinings(const Model& model, const Parts& parts) {
  std::map<Parts, std::set<int64_t>> found = {{parts, {}}};
  std::set<int64_t> counts = {1, 2, 4, 8};
  const auto add_rows = [&](std::span<const Place> table) {
    for (const size_t part : parts) {
      const std::optional<Placed> placed = placed_from(model, part, {table});
      const auto is_ours = [&](size_t other) { return std::ranges::count(parts, other) > 0; };
      if (!placed || placed->parts.size() < 2 || !std::ranges::all_of(placed->parts, is_ours)) {
        continue;
      }
      found.try_emplace(placed->parts);
      if (placed->place.groups != nullptr) counts.insert(model.settings()[*placed->place.groups]);
    }
  };
  add_rows(model[parts.front()].module->megatron);
  // A converter that was written for a kindred family takes this one's rows for that one's.
  for (const Family& family : families()) add_rows(family.hf);
  for (auto& [joined, groups] : found) {
    for (const int64_t count : counts) {
      const auto divides = [&](size_t part) { return model[part].size[kRow] % count == 0; };
      if (count > 0 && std::ranges::all_of(joined, divides)) groups.insert(count);
    }
  }
  return found;
}

}  // namespace

std::vector<Misreading> section_misreadings(const Model& model, const Parts& parts,
                                            std::string_view cause) {
  std::vector<Misreading> all;
  const auto describe = [&](const Parts& joined, int64_t groups) {
    const std::string names = names_of(model, joined);
    return groups == 1 ? names : fmt::format("{} in each of {} groups", names, groups);
  };
  const auto add = [&](const Parts& taken, int64_t taken_groups, const Parts& actual,
                       int64_t actual_groups) {
    all.push_back({{grouped(model, taken, taken_groups)},
                   {grouped(model, actual, actual_groups)},
                   nullptr,
                   {cause},
                   fmt::format("{} taken for {}", describe(actual, actual_groups),
                               describe(taken, taken_groups))});
  };
  for (size_t first = 0; first < parts.size(); ++first) {
    for (size_t second = first + 1; second < parts.size(); ++second) {
      const Parts pair = {parts[first], parts[second]};
      const Parts swapped = {pair[1], pair[0]};
      const bool alike = model[pair[0]].size == model[pair[1]].size;
      if (alike || second == first + 1) add(pair, 1, swapped, 1);
      if (!alike && second == first + 1) add(swapped, 1, pair, 1);
    }
  }
  for (const auto& [joined, counts] : joinings(model, parts)) {
    for (const int64_t taken : counts) {
      for (const int64_t actual : counts) {
        if (taken != actual) add(joined, taken, joined, actual);
      }
    }
  }
  return all;
}

}  // namespace reloom
