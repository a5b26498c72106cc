#include "codecs/dialects/settings.h"

#include <algorithm>
#include <cctype>

#include "base/json.h"

namespace reloom {

bool is_one_of(std::string_view word, Words words) {
  return std::ranges::find(words, word) != words.end();
}

std::string word_of(const Json& settings, std::string_view key, std::string_view usual) {
  std::string word = optional_value<std::string>(settings, key).value_or(std::string(usual));
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return std::tolower(c); });
  return word;
}

bool is_set(const Json& value) { return !value.empty() && value != false; }

bool rotates(const Json& settings) {
  return std::ranges::any_of(settings.items(), [](const auto& item) {
    const auto names = [&](std::string_view word) {
      return item.key().find(word) != std::string::npos;
    };
    return is_set(item.value()) &&
           std::ranges::any_of(Words{"rotation", "hadamard", "spinquant", "quarot"}, names);
  });
}

}  // namespace reloom
