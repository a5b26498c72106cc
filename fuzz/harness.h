#pragma once

#include <string>

#include "base/error.h"
#include "base/file.h"

namespace reloom::fuzz {

// Each target defines this. Anything that it throws, other than through `tolerate`, is a finding.
void run(const std::string& input);

// Bad input may cause an Error, and nothing else.
template <typename Action>
void tolerate(const Action& action) {
  try {
    action();
  } catch (const Error&) {
    return;
  }
}

// A folder of this process's, for parsers that take a path.
const fs::path& scratch();
fs::path put_file(const fs::path& path, const std::string& content);

}  // namespace reloom::fuzz
