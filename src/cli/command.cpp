#include "cli/command.h"

#include <array>
#include <new>

#include "cli/output.h"
#include "cli/signals.h"
#include "cli/subcommand.h"

namespace reloom::cli {
namespace {

struct Subcommand {
  const char* name;
  const char* summary;
  Action (*declare)(const Arguments&);
};

constexpr std::array kSubcommands = {
    Subcommand{"inspect", "Describe a checkpoint", declare_inspect},
    Subcommand{"convert", "Write a checkpoint in another layout", declare_convert},
    Subcommand{"verify", "Check a checkpoint, or compare two and name what differs",
               declare_verify},
    Subcommand{"diff", "Write what changed between two checkpoints as a patch", declare_diff},
    Subcommand{"repair", "Undo faults of arrangement, and keep the values", declare_repair},
    Subcommand{"sample", "Write a checkpoint of random weights, for trials", declare_sample},
};

int dispatch(const std::vector<std::string>& args, const Download& download) {
  const Arguments root("Converts and checks the weights of mixture-of-experts language models.",
                       "reloom " + version(),
                       "Exit status: 0 done or the same, 1 they differ, 2 error.");
  Common common;
  common.open.download = download;
  std::vector<std::pair<Arguments, Action>> actions;
  for (const Subcommand& subcommand : kSubcommands) {
    const Arguments arguments = root.subcommand(subcommand.name, subcommand.summary);
    actions.emplace_back(arguments, subcommand.declare(arguments));
    common.declare(arguments);
  }
  if (root.parse(args)) {
    for (const auto& [arguments, action] : actions) {
      if (arguments.chosen()) return action(common);
    }
  }
  return kDone;
}

}  // namespace

int run_command(const std::vector<std::string>& args, const Download& download) {
  // These would kill the process in mid-write. Ignored, they become errors that clean up.
  const ScopedSignals ignored({SIGXFSZ, SIGPIPE}, SIG_IGN);
  try {
    return dispatch(args, download);
  } catch (const ClosedPipe&) {
    return kFailed;
  } catch (const std::bad_alloc&) {
    write_stderr("error: out of memory; try a smaller --max-memory or fewer --threads\n");
  } catch (const std::exception& error) {
    print_message("error: ", error.what());
  }
  return kFailed;
}

}  // namespace reloom::cli
