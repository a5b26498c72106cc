#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "containers/arena.h"
#include "containers/pickle_value.h"

namespace reloom::pickle {

// Saves building a large attribute of the root instance that nobody reads. If `unused` follows
// `needed` there, it and all later attributes are left out, and only their syntax is checked.
struct Shortcut {
  std::string_view needed;
  std::string_view unused;
};

// A pickle of protocol 2 to 5, parsed into values that live as long as it does. Nothing is imported
// or called, and time and memory are linear in its size.
class Document {
 public:
  explicit Document(std::string bytes, const Shortcut& shortcut = {});

  [[nodiscard]] const Value& root() const { return root_; }
  [[nodiscard]] size_t size() const { return bytes_.size(); }
  // In the order of their opcodes.
  [[nodiscard]] std::span<const Value> persistent_ids() const { return persistent_ids_; }

 private:
  std::string bytes_;
  Arena arena_;
  std::vector<Value> persistent_ids_;
  Value root_;
};

// Takes the first of several pickles off the front of `bytes`.
std::string_view take_pickle(std::string_view& bytes);

}  // namespace reloom::pickle
