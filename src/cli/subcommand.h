#pragma once

#include <functional>
#include <span>
#include <string>

#include "cli/arguments.h"
#include "reloom/reloom.h"

namespace reloom::cli {

constexpr int kDone = 0;
constexpr int kDifferent = 1;
constexpr int kFailed = 2;

// The options that every subcommand takes.
struct Common {
  OpenOptions open;
  RunOptions resources;
  bool quiet = false;

  void declare(const Arguments& arguments);
  [[nodiscard]] Common with_lora(const std::optional<std::filesystem::path>& lora) const;
  void print_notes(std::span<const std::string> notes) const;
  // Runs a long call with a progress bar, and lets a signal stop it in good order.
  void run(const std::function<void(const RunOptions&)>& call) const;
};

// For a subcommand's first checkpoint.
void declare_lora(const Arguments& arguments, std::optional<std::filesystem::path>& lora);

// Runs a subcommand after parsing, and returns the exit status.
using Action = std::function<int(const Common&)>;

// Each declares its own arguments, and is listed in command.cpp.
Action declare_inspect(const Arguments& arguments);
Action declare_convert(const Arguments& arguments);
Action declare_verify(const Arguments& arguments);
Action declare_repair(const Arguments& arguments);
Action declare_sample(const Arguments& arguments);

}  // namespace reloom::cli
