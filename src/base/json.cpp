#include "base/json.h"

#include <cmath>
#include <vector>

#include "base/checked.h"
#include "base/error.h"
#include "base/file.h"
#include "base/json_members.h"

namespace reloom {
namespace {

constexpr size_t kMaxDepth = 64;
// Parsed, each takes up to 170 bytes.
constexpr int64_t kMostValues = int64_t{1} << 22;
constexpr int64_t kMaxFileSize = 256 * kMiB;

// Builds the document, with the checks that nlohmann's own builder lacks. Its callback parser
// could make them too, but takes quadratic time on an object of objects.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  // With `take_member`, the outermost object is left empty.
  explicit Builder(const TakeMember* take_member) : take_member_(take_member) {}

  Json take() { return std::move(open_.front().value.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return start(Json::object()); }
  bool start_array(size_t /*size*/) override { return start(Json::array()); }
  bool end_object() override { return end(); }
  bool end_array() override { return end(); }
  bool key(string_t& name) override {
    open_.back().key = name;
    return true;
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view message = error.what();
    fail("not valid JSON: {}", message.substr(message.find(']') + 2, 200));
  }

 private:
  struct Open {
    Json value;
    std::string key;
  };

  bool start(Json value) {
    if (open_.size() > kMaxDepth) fail("JSON is nested more than {} deep", kMaxDepth);
    open_.push_back({std::move(value), {}});
    return true;
  }
  bool end() {
    Json value = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(value));
  }
  bool add(Json value) {
    if (++values_ > kMostValues) fail("the JSON has more values than the limit of {}", kMostValues);
    auto& [parent, name] = open_.back();
    if (parent.is_array()) {
      parent.push_back(std::move(value));
    } else if (take_member_ != nullptr && open_.size() == 2) {
      (*take_member_)(name, value);
    } else if (const auto [place, added] = parent.get_ref<Json::object_t&>().try_emplace(name);
               added) {
      place->second = std::move(value);
    } else if (place->second != value) {
      fail("the key '{}' appears twice, as {} and as {}", name, json_brief(place->second),
           json_brief(value));
    }
    return true;
  }

  const TakeMember* take_member_;
  std::vector<Open> open_{{Json::array(), {}}};
  int64_t values_ = 0;
};

// Windows PowerShell redirects output as UTF-16 with a byte order mark.
std::optional<std::u16string> as_utf16(std::string_view text) {
  const bool little = text.starts_with("\xff\xfe");
  if (!little && !text.starts_with("\xfe\xff")) return std::nullopt;
  std::u16string units;
  for (size_t i = 2; i + 1 < text.size(); i += 2) {
    const auto low = static_cast<unsigned char>(text[little ? i : i + 1]);
    const auto high = static_cast<unsigned char>(text[little ? i + 1 : i]);
    units.push_back(static_cast<char16_t>(high << 8 | low));
  }
  return units;
}

[[noreturn]] void fail_type(const Json& value, std::string_view what, std::string_view expected) {
  fail("'{}' should be {}, but is {}", what, expected, json_brief(value));
}

Json build(std::string_view text, const TakeMember* take_member) {
  Builder builder(take_member);
  if (const auto units = as_utf16(text)) {
    Json::sax_parse(*units, &builder);
  } else {
    Json::sax_parse(text, &builder);
  }
  return builder.take();
}

}  // namespace

Json parse_json(std::string_view text) { return build(text, nullptr); }

bool for_each_json_member(std::string_view text, const TakeMember& take) {
  return build(text, &take).is_object();
}

Json read_json_object(const std::filesystem::path& path) {
  const std::string text = read_file(path, kMaxFileSize);
  refuse_lfs_pointer(text, path.string());
  return in_context(path.string(), [&] {
    Json value = parse_json(text);
    if (!value.is_object()) fail("expected a JSON object, found {}", json_brief(value));
    return value;
  });
}

std::string json_text(const Json& value) {
  return value.dump(2, ' ', true, Json::error_handler_t::replace) + "\n";
}

std::string json_brief(const Json& value) {
  constexpr size_t kLongest = 200;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

const Json* find_value(const Json& object, std::string_view key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

void fail_missing_key(std::string_view key) { fail("'{}' is missing", key); }

template <>
int64_t json_as(const Json& value, std::string_view what) {
  if (value.is_number_unsigned()) {
    if (value.get<uint64_t>() <= INT64_MAX) return value.get<int64_t>();
  } else if (value.is_number_integer()) {
    return value.get<int64_t>();
  } else if (value.is_number_float()) {
    const auto number = value.get<double>();
    if (std::abs(number) <= 0x1p53 && number == std::floor(number)) return std::llround(number);
  }
  fail_type(value, what, "a whole number");
}

template <>
double json_as(const Json& value, std::string_view what) {
  if (!value.is_number()) fail_type(value, what, "a number");
  return value.get<double>();
}

template <>
bool json_as(const Json& value, std::string_view what) {
  if (!value.is_boolean()) fail_type(value, what, "true or false");
  return value.get<bool>();
}

template <>
std::string json_as(const Json& value, std::string_view what) {
  if (!value.is_string()) fail_type(value, what, "a string");
  return value.get<std::string>();
}

}  // namespace reloom
