#pragma once

#include <string>
#include <string_view>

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

 private:
  std::string bytes_;
  Arena arena_;
  Value root_;
};

}  // namespace reloom::pickle
