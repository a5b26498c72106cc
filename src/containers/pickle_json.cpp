#include "containers/pickle_json.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/json.h"
#include "base/text.h"
#include "containers/bytes.h"
#include "containers/pickle_writer.h"

namespace reloom::pickle {
namespace {

constexpr size_t kMaxDepth = 48;
// A shared value is copied for each use, so a tiny pickle could describe an endless document.
// Its estimated bytes are held to a multiple of the pickle's.
constexpr size_t kNodeWeight = 64;
constexpr size_t kFreeWeight = 8 * kMiB;
constexpr size_t kWeightPerByte = 256;
constexpr size_t kMaxWeight = 256 * kMiB;

Json opaque(std::string_view description) { return {{"__opaque__", description}}; }

bool is_builtin(const Value& value, std::string_view name) {
  return value.is_instance("__builtin__", name) || value.is_instance("builtins", name);
}

class Describer {
 public:
  explicit Describer(size_t pickle_size)
      : budget_(std::min(kMaxWeight, kFreeWeight + kWeightPerByte * pickle_size)) {}

  Json describe(const Value& value) {
    spend(kNodeWeight);
    switch (value.kind) {
      case Kind::kNone:
        return nullptr;
      case Kind::kBool:
        return value.integer != 0;
      case Kind::kInt:
        return value.integer;
      case Kind::kFloat:
        return std::isfinite(value.real) ? Json(value.real) : opaque(fmt::format("{}", value.real));
      case Kind::kBigInt:
        if (value.size == 9 && value.characters[8] == 0)
          return little_endian({value.characters, 8});
        return opaque(fmt::format("an integer of {} bytes", value.size));
      case Kind::kText:
        return text(value.as_text());
      case Kind::kBytes:
        return opaque(fmt::format("{} bytes", value.size));
      case Kind::kGlobal:
        return {{"__global__", full_name(value)}};
      case Kind::kPersistentId:
        return opaque("a storage");
      case Kind::kTuple:
        return nested(value, nullptr);
      case Kind::kInstance:
        return nested(value, value.instance);
      default:
        return nested(value, value.sequence);
    }
  }

 private:
  void spend(size_t weight) {
    if (weight > budget_) fail("the pickle expands to far more than a checkpoint's settings need");
    budget_ -= weight;
  }

  std::string text(std::string_view value) {
    spend(value.size());
    return is_utf8(value) ? std::string(value) : printable(value);
  }

  std::string full_name(const Value& global) {
    return text(global.module_name()) + "." + text(global.name());
  }

  // Every cycle passes through a mutable value, which has an `identity`.
  Json nested(const Value& value, const void* identity) {
    if (identity != nullptr && std::ranges::find(path_, identity) != path_.end()) {
      return opaque("a reference to a value that holds it");
    }
    if (path_.size() == kMaxDepth) return opaque("a value that is nested too deep");
    path_.push_back(identity);
    Json result = Json::object();
    if (value.kind == Kind::kInstance) {
      result = instance(value);
    } else if (value.kind == Kind::kDict) {
      add_entries(value.entries(), result);
    } else {
      result = array(value.items());
    }
    path_.pop_back();
    return result;
  }

  Json array(std::span<const Value> items) {
    Json result = Json::array();
    for (const Value& item : items) result.push_back(describe(item));
    return result;
  }

  void add_entries(std::span<const Value> entries, Json& object) {
    for (size_t i = 0; i < entries.size(); i += 2) {
      const Json key = describe(entries[i]);
      Json value = describe(entries[i + 1]);
      if (key.is_string()) {
        object[key.get_ref<const std::string&>()] = std::move(value);
      } else {
        object.emplace(json_brief(key), std::move(value));  // The key 1 never hides the key "1".
      }
    }
  }

  void add_state(const Value& state, Json& object) {
    const auto is_table = [](const Value& part) {
      return part.kind == Kind::kDict || part.kind == Kind::kNone;
    };
    // A class with __slots__ has two tables of attributes.
    const bool pair = state.kind == Kind::kTuple && state.size == 2;
    const std::span<const Value> tables = pair ? state.items() : std::span(&state, 1);
    if (!std::ranges::all_of(tables, is_table)) {
      object["__state__"] = describe(state);
      return;
    }
    for (const Value& table : tables) {
      if (table.kind == Kind::kDict) add_entries(table.entries(), object);
    }
  }

  Json instance(const Value& value) {
    const auto& [callable, arguments, state, contents] = *value.instance;
    if ((is_builtin(value, "set") || is_builtin(value, "frozenset")) && arguments.size == 1) {
      return describe(arguments.items()[0]);
    }
    Json result = Json::object();
    if (contents != nullptr) add_entries(contents->entries.view(), result);
    if ((value.is_instance("collections", "OrderedDict") && arguments.size == 0) ||
        value.is_instance("collections", "defaultdict")) {
      return result;
    }
    add_state(state, result);
    if (contents != nullptr && contents->items.size != 0) {
      result["__items__"] = array(contents->items.view());
    }
    if (arguments.size != 0) result["__args__"] = array(arguments.items());
    result["__class__"] = callable.kind == Kind::kGlobal ? full_name(callable) : "?";
    return result;
  }

  size_t budget_;
  std::vector<const void*> path_;
};

void write_value(Writer& out, const Json& value, size_t depth);

void write_global(Writer& out, const Json& name) {
  const auto text = json_as<std::string>(name, "a Python name");
  const size_t dot = text.rfind('.');
  if (dot == std::string::npos) fail("the Python name '{}' lacks a module", text);
  out.global(text.substr(0, dot), text.substr(dot + 1));
}

void write_items(Writer& out, const Json& items, Op closing, size_t depth) {
  out.op(Op::kMark);
  for (const Json& item : items) write_value(out, item, depth + 1);
  out.op(closing);
}

void write_dict(Writer& out, const Json& object, size_t depth) {
  out.op(Op::kEmptyDict);
  out.op(Op::kMark);
  for (const auto& entry : object.items()) {
    if (entry.key() == "__class__" || entry.key() == "__args__") continue;
    out.text(entry.key());
    write_value(out, entry.value(), depth + 1);
  }
  out.op(Op::kSetItems);
}

void write_object(Writer& out, const Json& object, size_t depth) {
  for (const char* key : {"__opaque__", "__state__", "__items__"}) {
    if (object.contains(key)) fail("{} cannot be pickled", json_brief(object));
  }
  if (const Json* name = find_value(object, "__global__")) return write_global(out, *name);
  const Json* type = find_value(object, "__class__");
  const Json* arguments = find_value(object, "__args__");
  if (arguments != nullptr && (type == nullptr || !arguments->is_array())) {
    fail("'__args__' must be a list, beside a '__class__'");
  }
  if (type == nullptr) return write_dict(out, object, depth);
  write_global(out, *type);
  if (arguments != nullptr) {
    write_items(out, *arguments, Op::kTuple, depth);
    out.op(Op::kReduce);
  } else {
    out.op(Op::kEmptyTuple);
    out.op(Op::kNewObj);
  }
  if (object.size() > (arguments != nullptr ? 2 : 1)) {
    write_dict(out, object, depth);
    out.op(Op::kBuild);
  }
}

void write_value(Writer& out, const Json& value, size_t depth) {
  if (depth > kMaxDepth) fail("a value nested more than {} deep cannot be pickled", kMaxDepth);
  if (value.is_null()) return out.op(Op::kNone);
  if (value.is_boolean()) return out.boolean(value.get<bool>());
  if (value.is_number_unsigned()) return out.unsigned_integer(value.get<std::uint64_t>());
  if (value.is_number_integer()) return out.integer(value.get<int64_t>());
  if (value.is_number_float()) return out.real(value.get<double>());
  if (value.is_string()) return out.text(value.get_ref<const std::string&>());
  if (value.is_object()) return write_object(out, value, depth);
  if (!value.is_array()) fail("binary JSON cannot be pickled");
  out.op(Op::kEmptyList);
  write_items(out, value, Op::kAppends, depth);
}

}  // namespace

Json to_json(const Document& document) {
  return Describer(document.size()).describe(document.root());
}

std::string from_json(const Json& value) {
  Writer out;
  write_value(out, value, 0);
  return std::move(out).finish();
}

}  // namespace reloom::pickle
