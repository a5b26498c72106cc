#include <rapidjson/encodedstream.h>
#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

#include <algorithm>
#include <charconv>
#include <vector>

#include "base/checked.h"
#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/json_members.h"
#include "base/json_verbatim.h"

namespace reloom {
namespace {

constexpr size_t kMaxDepth = 64;
// Parsed, each takes up to 170 bytes.
constexpr int64_t kMostValues = int64_t{1} << 22;
constexpr int64_t kMaxFileSize = 256 * kMiB;

// Numbers come as text, since RapidJSON would round long integers, and 1.1.0 some doubles wrongly.
constexpr unsigned kStrictFlags =
    rapidjson::kParseValidateEncodingFlag | rapidjson::kParseNumbersAsStringsFlag;

template <typename Number>
bool read_number(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

Json number_from(std::string_view text) {
  if (std::uint64_t count = 0; read_number(text, count)) return count;
  if (std::int64_t negative = 0; read_number(text, negative)) return negative;
  if (text.find_first_of("NI") != std::string_view::npos) {
    // RapidJSON takes other spellings too, which Python could not read back.
    if (text != "NaN" && text != "Infinity" && text != "-Infinity") {
      fail("not valid JSON: {} is not a number", text.substr(0, 20));
    }
  } else if (double real = 0;
             text.find_first_of(".eE") != std::string_view::npos && read_number(text, real)) {
    return real;
  }
  return verbatim_number(text);
}

// RapidJSON 1.1.0 lets the second half of a surrogate pair pass alone, which is not UTF-8.
std::string_view whole_characters(std::string_view text) {
  for (size_t at = 0; (at = text.find('\xed', at)) != std::string_view::npos;) {
    if (static_cast<unsigned char>(text[++at]) >= 0xa0) {
      fail("not valid JSON: a string holds half of a surrogate pair");
    }
  }
  return text;
}

// Builds the document from RapidJSON's events, within our limits.
class Builder final : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, Builder> {
 public:
  // With `take_member`, the outermost object is left empty.
  explicit Builder(const TakeMember* take_member = nullptr) : take_member_(take_member) {}

  Json take() { return std::move(open_.front().value.front()); }

  // NOLINTBEGIN(readability-identifier-naming): RapidJSON's names.
  bool Null() { return add(nullptr); }
  bool Bool(bool value) { return add(value); }
  bool RawNumber(const char* text, size_t size, bool /*copy*/) {
    return add(number_from({text, size}));
  }
  bool String(const char* text, size_t size, bool /*copy*/) {
    return add(whole_characters({text, size}));
  }
  bool Key(const char* text, size_t size, bool /*copy*/) {
    open_.back().key = whole_characters({text, size});
    return true;
  }
  bool StartObject() { return start(Json::object()); }
  bool StartArray() { return start(Json::array()); }
  bool EndObject(size_t /*size*/) { return end(); }
  bool EndArray(size_t /*size*/) { return end(); }
  // NOLINTEND(readability-identifier-naming)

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

void check_parsed(const rapidjson::ParseResult& result, std::string_view text) {
  if (!result.IsError()) return;
  fail("not valid JSON, in line {} near byte {}: {}",
       1 + std::ranges::count(text.substr(0, result.Offset()), '\n'), result.Offset(),
       rapidjson::GetParseError_En(result.Code()));
}

rapidjson::ParseResult read_strictly(std::string_view text, Builder& builder) {
  rapidjson::MemoryStream bytes(text.data(), text.size());
  return rapidjson::Reader().Parse<kStrictFlags>(bytes, builder);
}

}  // namespace

Json parse_json(std::string_view text) {
  rapidjson::MemoryStream bytes(text.data(), text.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> characters(bytes);
  rapidjson::GenericReader<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>> reader;
  Builder builder;
  check_parsed(reader.Parse<kStrictFlags | rapidjson::kParseNanAndInfFlag>(characters, builder),
               text);
  return builder.take();
}

Json parse_leading_json(std::string_view text) {
  Builder builder;
  const rapidjson::ParseResult result = read_strictly(text, builder);
  if (result.Code() != rapidjson::kParseErrorDocumentRootNotSingular) check_parsed(result, text);
  return builder.take();
}

bool for_each_json_member(std::string_view text, const TakeMember& take) {
  Builder builder(&take);
  check_parsed(read_strictly(text, builder), text);
  return builder.take().is_object();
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

}  // namespace reloom
