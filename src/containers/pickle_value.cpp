#include "containers/pickle_value.h"

#include <array>

namespace reloom::pickle {
namespace {

// Attributes are searched in turn, so many instances sharing a huge dict would take quadratic time.
constexpr size_t kMaxAttributes = 64;

void expect(const Value& value, Kind kind, std::string_view expected) {
  if (value.kind != kind) fail("expected {}, found {}", expected, value.describe());
}

std::string short_name(const Value& global) {
  constexpr size_t kLongest = 100;
  return fmt::format("{}.{}", global.module_name().substr(0, kLongest),
                     global.name().substr(0, kLongest));
}

}  // namespace

int64_t Value::as_int() const {
  expect(*this, Kind::kInt, "an integer");
  return integer;
}

std::string_view Value::as_text() const {
  expect(*this, Kind::kText, "a string");
  return {characters, size};
}

Dims Value::as_dims() const {
  const bool wrapped = is_instance("torch", "Size") && instance->arguments.size == 1;
  Dims dims;
  for (const Value& item : (wrapped ? instance->arguments.items()[0] : *this).items()) {
    if (item.as_int() < 0) fail("a size, offset or stride is negative: {}", item.integer);
    dims.push_back(item.integer);
  }
  return dims;
}

const Instance& Value::as_instance() const {
  expect(*this, Kind::kInstance, "an instance");
  return *instance;
}

std::span<const Value> Value::items() const {
  if (kind == Kind::kList) return sequence->view();
  expect(*this, Kind::kTuple, "a tuple or a list");
  return {elements, size};
}

std::span<const Value> Value::entries() const {
  expect(*this, Kind::kDict, "a dict");
  return sequence->view();
}

std::string_view Value::module_name() const {
  expect(*this, Kind::kGlobal, "a global name");
  return {elements[0].characters, elements[0].size};
}

std::string_view Value::name() const {
  expect(*this, Kind::kGlobal, "a global name");
  return {elements[1].characters, elements[1].size};
}

bool Value::is_global(std::string_view module, std::string_view global) const {
  return kind == Kind::kGlobal && name() == global && module_name() == module;
}

bool Value::is_instance(std::string_view module, std::string_view global) const {
  return kind == Kind::kInstance && instance->callable.is_global(module, global);
}

Value Value::find_attribute(std::string_view key) const {
  const std::span<const Value> state = as_instance().state.entries();
  if (state.size() > 2 * kMaxAttributes) {
    fail("{} has more than {} attributes", describe(), kMaxAttributes);
  }
  // As in Python, the last of two equal keys wins.
  for (size_t end = state.size(); end > 0; end -= 2) {
    const Value& found = state[end - 2];
    if (found.kind == Kind::kText && found.as_text() == key) return state[end - 1];
  }
  return {};
}

Value Value::attribute(std::string_view key) const {
  const Value value = find_attribute(key);
  if (value.kind == Kind::kNone) fail("{} has no '{}'", describe(), key);
  return value;
}

std::string Value::describe() const {
  if (kind == Kind::kGlobal) return short_name(*this);
  if (kind == Kind::kInstance && instance->callable.kind == Kind::kGlobal) {
    return "an instance of " + short_name(instance->callable);
  }
  // In the order of Kind.
  constexpr std::array<std::string_view, 13> kNames = {
      "None",    "a bool", "an integer", "a float",  "a huge integer", "a string",       "bytes",
      "a tuple", "a list", "a dict",     "a global", "an instance",    "a persistent id"};
  return std::string(kNames.at(static_cast<size_t>(kind)));
}

}  // namespace reloom::pickle
