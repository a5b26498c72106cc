#pragma once

#include <functional>

#include "cli/subcommand.h"

namespace reloom::cli {

// The options for every field of a target but its layout and its release.
void declare_form(const Arguments& arguments, Target& target);

// What the subcommands that write a checkpoint share.
class Saving {
 public:
  using Write = std::function<SaveReport(const SaveOptions&, const RunOptions&)>;

  void declare(const Arguments& arguments);
  // For a subcommand that can be resumed and split.
  void declare_sharing(const Arguments& arguments);
  // Calls `write`, and prints what it reports.
  void run(const Common& common, const Write& write) const;
  [[nodiscard]] bool dry_run() const { return options_.dry_run; }

 private:
  SaveOptions options_;
  bool no_fsync_ = false;
};

}  // namespace reloom::cli
