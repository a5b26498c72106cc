#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "layouts/layout.h"

namespace reloom {

// The faults of arrangement that converters make. Each comes from taking a matrix that was laid out
// one way to be laid out another way, so each is a pair of layouts.

// The rows of a few parameters, joined in one matrix.
struct Order {
  Rows rows;
  bool transposed = false;
};

// A wrong order of the codes in a packed word. What belongs at place i lies at `places[i]`.
struct WordOrder {
  std::vector<std::uint8_t> places;
  std::string_view cause;
  std::string_view detail;
};

// The exchange of each two comes first.
std::span<const WordOrder> word_orders();

// Lay the broken parameters out as `taken`, and that memory holds the right ones as `actual`.
struct Misreading {
  Order taken;
  Order actual;
  const WordOrder* packing = nullptr;  // Neighbouring columns are out of order too.
  std::vector<std::string_view> causes{};
  std::string detail{};

  [[nodiscard]] bool covers(size_t parameter) const;
};

struct Element {
  size_t parameter = 0;
  int64_t row = 0;
  int64_t column = 0;
  bool operator==(const Element&) const = default;
};

// Where the values that belong at `right` lie in the broken parameters. Those are of one parameter,
// in the order of their rows.
std::vector<Element> misplace(const Model& model, const Misreading& misreading,
                              std::span<const Element> right);

// No fault at all, in the order that they are stored in, which is the quickest to copy.
Misreading no_misreading(const Model& model, const std::vector<size_t>& parts, bool interleaved);

// Every known way to misread these parameters, the simplest first. The first is no fault at all.
// The lists for weights and for their biases run in step.
std::vector<Misreading> known_misreadings(const Model& model, const std::vector<size_t>& parts,
                                          bool interleaved);

// Row r of a router is found at `places[r]`.
Misreading permuted_rows(const Model& model, size_t parameter, const std::vector<int64_t>& places);

}  // namespace reloom
