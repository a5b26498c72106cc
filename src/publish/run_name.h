#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace reloom {

// A name that no other run on any machine has, and which tells this process. It has no dot.
std::string new_run_name();

enum class RunState : std::uint8_t { kAlive, kGone, kUnknown };

// Of the run's process. Unknown if that is on another machine or in another container.
RunState state_of_run(std::string_view name);

}  // namespace reloom
