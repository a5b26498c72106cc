#pragma once

#include <string>

#include "cli/subcommand.h"
#include "reloom/adapter.h"

namespace reloom::cli {

// Prints its notes, which name it if it is one of two.
Adapter open_noting(const std::string& path, const Common& common, bool one_of_two = false);

void print_adapter(const Adapter& adapter);

}  // namespace reloom::cli
