#pragma once

#include <random>
#include <string>

#include "base/checked.h"
#include "support/testing.h"

namespace reloom {

inline std::string fixture_bytes(const std::string& name) { return read_file(fixture(name), kGiB); }

inline void replace_file(const fs::path& path, const std::string& content) {
  fs::remove(path);
  write_file(path, content, false);
}

// Every occurrence; there must be one.
inline std::string replaced(std::string text, const std::string& from, const std::string& to) {
  size_t at = text.find(from);
  EXPECT_NE(at, std::string::npos) << from;
  for (; at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

// `parse` must refuse every truncation of `valid` with an Error, and meet changed bytes with an
// Error or success. Any other exception fails the test.
template <typename Parse>
void expect_damage_is_survived(const std::string& valid, int rounds, const Parse& parse) {
  parse(valid);
  int refused = 0;
  for (int seed = 0; seed < rounds; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    std::mt19937 random(static_cast<unsigned>(seed));
    const size_t kept = seed == 0 ? valid.size() - 1 : random() % valid.size();
    EXPECT_THROW(parse(valid.substr(0, kept)), Error);
    std::string bytes = valid;
    for (int change = 0; change <= seed % 3; ++change) {
      char& byte = bytes[random() % bytes.size()];
      byte = static_cast<char>(seed % 2 == 0 ? byte ^ (1 << random() % 8) : random() % 256);
    }
    try {
      parse(bytes);
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
}

}  // namespace reloom
