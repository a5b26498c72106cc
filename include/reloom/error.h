#pragma once

#include <stdexcept>

namespace reloom {

/// Bad input or a failed operation. The message names the cause and is safe to print.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Thrown when `RunOptions::should_stop` returned true.
class Cancelled : public Error {
 public:
  Cancelled() : Error("interrupted") {}
};

}  // namespace reloom
