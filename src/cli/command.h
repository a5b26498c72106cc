#pragma once

#include <string>
#include <vector>

#include "reloom/options.h"

namespace reloom::cli {

// The whole command, for the binary and for the Python script. `args` omits the program's name.
// Prints results and errors, and returns the exit status.
int run_command(const std::vector<std::string>& args, const Download& download = {});

}  // namespace reloom::cli
