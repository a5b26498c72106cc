#include "base/json.h"
#include "containers/damage.h"
#include "containers/pickle_json.h"

namespace reloom::pickle {
namespace {

using namespace std::string_literals;

Json load(const std::string& bytes) { return to_json(Document(bytes)); }
Json load_body(const std::string& body) { return load("\x80\x04" + body + "."); }

std::string repeated(const std::string& text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

TEST(Pickle, DescribesValues) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"(N\x88\x89K\xffM\xff\xffJ\xfe\xff\xff\xfft", "[null,true,false,255,65535,-2]"},
      {"(\x8a\x00\x8a\x02\x00\x80G\x3f\xf8\0\0\0\0\0\0t"s, "[0,-32768,1.5]"},
      {"\x8a\x09\xff\xff\xff\xff\xff\xff\xff\xff\x00"s, "18446744073709551615"},
      {"\x8a\x0a" + repeated("z", 10), R"({"__opaque__":"an integer of 10 bytes"})"},
      {"G\x7f\xf0\0\0\0\0\0\0"s, R"({"__opaque__":"inf"})"},
      {"G\x7f\xf8\0\0\0\0\0\0"s, R"({"__opaque__":"nan"})"},
      {"\x96\x02\0\0\0\0\0\0\0zz"s, R"({"__opaque__":"2 bytes"})"},
      {"\x8c\x02z\xff", R"("z\\xff")"},
      {"\x8c\x03\n\xc3\xa9", R"("\n\u00e9")"},
      {"\x8f(K\x01\x90", "[1]"},
      {"c__builtin__\nset\n]K\x01"
       "a\x85R",
       "[1]"},
      {"}(U\x01"
       "1\x88K\x01\x89K\x01K\x02\x86Nu",
       R"({"1":true,"[1,2]":null})"},
      {"ccollections\nOrderedDict\n)RU\x01kNs", R"({"k":null})"},
      {"\x8c\x05torch\x8c\x04half\x93", R"({"__global__":"torch.half"})"},
      {"cm\nColor\nK\x01\x85R", R"({"__class__":"m.Color","__args__":[1]})"},
      {"cm\nC\n)\x81N}U\x01kK\x01s\x86"
       "b",
       R"({"__class__":"m.C","k":1})"},
      {"cm\nC\n)\x81K\x07"
       "bNa",
       R"({"__class__":"m.C","__state__":7,"__items__":[null]})"},
      {"]\x94h\x00"
       "a"s,
       R"([{"__opaque__":"a reference to a value that holds it"}])"},
      {"]\x94h\x00K\x01"
       "a\x86"s,
       "[[1],[1]]"},
  };
  for (const auto& [body, expected] : cases) EXPECT_EQ(load_body(body), parse_json(expected));
}

TEST(Pickle, NamesTheBrokenRule) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "exactly one value"},
      {"NN", "exactly one value"},
      {"N.N", "more bytes follow"},
      {"N(\x85", "lacks its operands"},
      {"t", "no start"},
      {"h\x05", "never made"},
      {"Nr\xff\xff\xff\x7f", "out of order"},
      {"}(Nu", "no value"},
      {"NNa", "added to None"},
      {"]Nb", "set on a list"},
      {"NNR", "not a tuple"},
      {"NN\x93", "not a string"},
      {"\x97", "0x97 is not supported"},
      {"cmodule", "ends too early"},
      {"\x8d\xff\xff\xff\xff\xff\xff\xff\xff", "ends too early"},
      {repeated("(", 20'000), "nested too deep"},
      {"N" + repeated("2\x86", 40), "expands"},
  };
  for (const auto& broken : cases) {
    EXPECT_THAT([&] { load_body(broken.first); }, fails_with(broken.second));
  }
  EXPECT_THAT([] { load("\x80\x06N."); }, fails_with("protocol 2 to 5"));
}

TEST(Pickle, DeepNestingNeedsNoDeepRecursion) {
  EXPECT_THAT(load_body("N" + repeated("\x85", 500'000)).dump(), testing::HasSubstr("too deep"));
}

TEST(Pickle, ShortcutSkipsOnlyWhatFollowsTheNeededAttribute) {
  const std::string bytes =
      "\x80\x04"
      "cm\nC\n)\x81}(\x8c\x01xK\x01\x8c\x01yK\x02ub.";
  EXPECT_FALSE(to_json(Document(bytes, {.needed = "x", .unused = "y"})).contains("y"));
  EXPECT_EQ(to_json(Document(bytes, {.needed = "y", .unused = "x"})), load(bytes));
  EXPECT_THROW(Document(bytes.substr(0, bytes.size() - 1), {.needed = "x", .unused = "y"}), Error);
}

TEST(Pickle, WritesWhatItDescribes) {
  const Json value = parse_json(R"({"args": {"__class__": "argparse.Namespace",
      "dtype": {"__global__": "torch.bfloat16"}, "kind": {"__class__": "a.b.C", "__args__": [2]}},
      "numbers": [0, 255, 256, 65536, -1, 2147483648, -2147483649, 18446744073709551615, 1e-5],
      "others": [null, true, "\u00e9", {}, []]})");
  EXPECT_EQ(load(from_json(value)), value);
  expect_damage_is_survived(from_json(value), 3000, load);
}

TEST(Pickle, RefusesWhatItCannotWrite) {
  for (const char* text :
       {R"({"__global__": "a\n.b"})", R"({"__global__": "a"})", R"({"__opaque__": "x"})",
        R"({"__args__": []})", R"({"__class__": 1})"}) {
    EXPECT_THROW(from_json(parse_json(text)), Error) << text;
  }
  EXPECT_THROW(from_json("\xff"), Error);
}

}  // namespace
}  // namespace reloom::pickle
