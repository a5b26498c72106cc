#include "base/json.h"

#include <bit>
#include <cmath>
#include <random>

#include "base/json_members.h"
#include "support/testing.h"

namespace reloom {
namespace {

std::string in_units(std::u16string_view text, bool little) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(little ? unit & 0xff : unit >> 8);
    bytes += static_cast<char>(little ? unit >> 8 : unit & 0xff);
  }
  return bytes;
}

void read_members(std::string_view text) {
  for_each_json_member(text, [](const std::string&, const Json&) {});
}

TEST(Json, ReadsWhatEditorsSave) {
  EXPECT_EQ(required_value<int64_t>(parse_json("\xef\xbb\xbf{\"a\":\r\n1e6}"), "a"), 1'000'000);
  const Json wanted = parse_json(R"({"é": ["模😀", 7, -Infinity]})");
  for (const bool little : {true, false}) {
    EXPECT_EQ(parse_json(in_units(u"\ufeff{\"é\": [\"模😀\", 7, -Infinity]}", little)), wanted);
    EXPECT_EQ(parse_json(in_units(u"{\"é\": [\"模😀\", 7, -Infinity]}", little)), wanted);
  }
}

TEST(Json, KeepsEveryNumberThatPythonWrites) {
  const std::string text =
      "[NaN,Infinity,-Infinity,1000000000000000019884624838656,-9223372036854775809,"
      "18446744073709551615,-9223372036854775808,5e-324,1.7976931348623157e+308,-0.0,1e-06]";
  EXPECT_EQ(json_brief(parse_json(text)), text);
  EXPECT_EQ(parse_json(json_text(parse_json(text))), parse_json(text));
  EXPECT_EQ(json_as<double>(parse_json(text)[3], "a"), 1e30);
  EXPECT_EQ(parse_json(R"({"a": NaN, "a": NaN})").size(), 1);
}

TEST(Json, ASettingMustBeFinite) {
  for (const Json& value : parse_json("[NaN, Infinity, -Infinity]")) {
    EXPECT_THAT([&] { json_as<double>(value, "a"); }, fails_with("a finite number"));
    EXPECT_THAT([&] { json_as<int64_t>(value, "a"); }, fails_with("a whole number"));
  }
}

TEST(Json, DoublesKeepEveryBit) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 5000; ++trial) {
    const auto value = std::bit_cast<double>(random());
    if (!std::isfinite(value)) continue;
    for (const std::string& text : {json_brief(value), fmt::format("{:.25e}", value)}) {
      ASSERT_EQ(parse_json(text).get<double>(), value) << text;
    }
  }
}

TEST(Json, IsWrittenAsPythonWritesIt) {
  EXPECT_EQ(json_text(parse_json(R"({"é\n": [1.0, {}, [], null], "a": {"b": "\u0000\u202e"}})")),
            R"({
  "a": {
    "b": "\u0000\u202e"
  },
  "\u00e9\n": [
    1.0,
    {},
    [],
    null
  ]
}
)");
}

TEST(Json, RefusesWhatIsAmbiguous) {
  EXPECT_THAT([] { parse_json(R"({"a": 1, "a": 2})"); }, fails_with("'a' appears twice"));
  EXPECT_THAT([] { parse_json(R"({"a": NaN, "a": null})"); }, fails_with("as NaN and as null"));
  EXPECT_THAT([] { parse_json(std::string(1000, '[')); }, fails_with("nested"));
  EXPECT_THAT([] { parse_json("{\n\"a\": }"); }, fails_with("not valid JSON, in line 2"));
  for (const char* bad : {"", "[1,]", "{} {}", "[Inf]", "[-NaN]", "[NaN.5]", "[nan]", "[01]",
                          R"(["\udc00"])", R"({"\ud800": 1})", "[\"\xff\"]", "[\"\xed"}) {
    EXPECT_THAT([&] { parse_json(bad); }, fails_with("not valid JSON")) << bad;
  }
  EXPECT_THAT([] { required_value<int64_t>({{"a", 1.5}}, "a"); }, fails_with("a whole number"));
  EXPECT_THAT([] { required_value<bool>({{"a", "false"}}, "a"); }, fails_with("true or false"));
}

TEST(Json, HeadersAreStrict) {
  read_members(R"({"é": 1}  )");
  for (const std::string& bad : {std::string(R"({"a": NaN})"), std::string("\xef\xbb\xbf{}"),
                                 in_units(u"\ufeff{}", true), std::string("{\"\xff\": 1}")}) {
    EXPECT_THAT([&] { read_members(bad); }, fails_with("not valid JSON")) << bad;
  }
}

TEST(Json, ReadsTheStartOfAFile) {
  EXPECT_EQ(parse_leading_json(R"([1, 2], "cut sh)"), Json::array({1, 2}));
  EXPECT_THAT([] { parse_leading_json("[1, 2"); }, fails_with("not valid JSON"));
}

}  // namespace
}  // namespace reloom
