#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "tensor/box.h"

namespace reloom::pickle {

enum class Kind : std::uint8_t {
  kNone,
  kBool,
  kInt,
  kFloat,
  kBigInt,  // Beyond int64_t; little-endian two's complement.
  kText,    // Not checked to be UTF-8.
  kBytes,
  kTuple,
  kList,  // Or a set.
  kDict,
  kGlobal,
  kInstance,
  kPersistentId,
};

struct Sequence;
struct Instance;

// A Python value as a pickle describes it. It owns nothing, and may be shared or hold itself: code
// that walks one must bound its own work. Asking for the wrong kind is an error.
struct Value {
  Kind kind = Kind::kNone;
  std::uint32_t size = 0;  // Of `characters` or `elements`.
  union {
    int64_t integer = 0;
    double real;
    const char* characters;
    const Value* elements;  // Of a tuple; a global's module and name; a persistent id.
    Sequence* sequence;
    Instance* instance;
  };

  [[nodiscard]] int64_t as_int() const;
  [[nodiscard]] std::string_view as_text() const;
  // A tuple or torch.Size of integers, none negative.
  [[nodiscard]] Dims as_dims() const;
  [[nodiscard]] const Instance& as_instance() const;
  // Of a tuple or a list.
  [[nodiscard]] std::span<const Value> items() const;
  // A dict's keys and values, in turn.
  [[nodiscard]] std::span<const Value> entries() const;

  // Of a global.
  [[nodiscard]] std::string_view module_name() const;
  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] bool is_global(std::string_view module, std::string_view global) const;
  // Whether this is the result of calling that global.
  [[nodiscard]] bool is_instance(std::string_view module, std::string_view global) const;

  // Of an instance with a few attributes; None if it lacks this one.
  [[nodiscard]] Value find_attribute(std::string_view key) const;
  [[nodiscard]] Value attribute(std::string_view key) const;

  // For messages: "a dict", "an instance of torch.Size".
  [[nodiscard]] std::string describe() const;
};

static_assert(sizeof(Value) == 16);

struct Sequence {
  Value* values = nullptr;
  std::uint32_t size = 0;
  std::uint32_t capacity = 0;

  [[nodiscard]] std::span<const Value> view() const { return {values, size}; }
};

// A call that was not made, and what was to be done to its result.
struct Instance {
  // For subclasses of list and dict.
  struct Contents {
    Sequence items;
    Sequence entries;
  };

  Value callable;
  Value arguments;  // A tuple.
  Value state;
  Contents* contents = nullptr;
};

}  // namespace reloom::pickle
