#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "cli/arguments.h"
#include "reloom/reloom.h"

namespace reloom::cli {

constexpr int kDone = 0;
constexpr int kDifferent = 1;
constexpr int kFailed = 2;

// What is applied to one of a subcommand's checkpoints as it is read.
struct Overlays {
  std::vector<std::string> patches;
  std::optional<std::filesystem::path> lora;

  // `whose` names that checkpoint in the help.
  void declare_patches(const Arguments& arguments, const std::string& option,
                       const std::string& whose);
  // --patch and --lora.
  void declare(const Arguments& arguments, const std::string& whose);
  [[nodiscard]] bool empty() const { return patches.empty() && !lora; }
};

// The options that every subcommand takes.
struct Common {
  OpenOptions open;
  RunOptions resources;
  bool quiet = false;

  void declare(const Arguments& arguments);
  [[nodiscard]] Common with(const Overlays& overlays) const;
  void print_notes(std::span<const std::string> notes) const;
  // Runs a long call with a progress bar, and lets a signal stop it in good order.
  void run(const std::function<void(const RunOptions&)>& call) const;
};

// Runs a subcommand after parsing, and returns the exit status.
using Action = std::function<int(const Common&)>;

// Each declares its own arguments, and is listed in command.cpp.
Action declare_inspect(const Arguments& arguments);
Action declare_convert(const Arguments& arguments);
Action declare_verify(const Arguments& arguments);
Action declare_diff(const Arguments& arguments);
Action declare_repair(const Arguments& arguments);
Action declare_sample(const Arguments& arguments);

}  // namespace reloom::cli
