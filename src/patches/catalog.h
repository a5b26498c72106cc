#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tensor/piece.h"

// What a patch says of the model. docs/patches.md defines the format.
namespace reloom {

// A run of bytes that is the same in every layout, cut into pages.
struct Series {
  enum class Kind : std::uint8_t {
    kValues,  // A parameter's values in row-major order.
    kCells,   // A quantized parameter's cells in one plane, in row-major order.
    // A plane as it is stored, where its cells cannot be told apart by parameter. The name and the
    // expert are those of the tensor's first piece.
    kPlane,
    kCalibration,  // A calibrated scale, by its tensor's name.
  };

  Kind kind = Kind::kValues;
  std::string name{};
  std::string shape{};  // Of the values.
  std::string form{};   // A dtype's name, or all that the meaning of a plane's bytes depends on.
  int64_t expert = 0;
  int64_t plane = 0;
  int64_t width = 1;  // Of an element, in bytes.
  int64_t bytes = 0;
  int64_t page = 0;  // In bytes. The last may be shorter.
  bool mtp = false;  // Some layouts have no place for it.

  [[nodiscard]] bool is_coded() const { return kind == Kind::kCells || kind == Kind::kPlane; }
  [[nodiscard]] int64_t pages() const { return ceil_div(bytes, page); }
  [[nodiscard]] Range page_range(int64_t first, int64_t count = 1) const {
    return intersect({0, bytes}, {first * page, count * page});
  }
  // As a patch stores it.
  [[nodiscard]] std::string record() const;
  bool operator==(const Series&) const = default;
};

struct Catalog {
  static constexpr int64_t kLargestPage = 16 * kMiB;

  std::string model_type;
  bool carried = false;
  std::vector<Series> series;

  static Catalog parse(std::string_view bytes);
  [[nodiscard]] std::string bytes() const;

  // The number of each series' first page, and then the number of all pages.
  [[nodiscard]] std::vector<int64_t> first_pages() const;
  [[nodiscard]] bool is_quantized() const;
  bool operator==(const Catalog&) const = default;
};

}  // namespace reloom
