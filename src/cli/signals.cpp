#include "cli/signals.h"

#include <atomic>

namespace reloom::cli {
namespace {

// Atomic, since any thread may take the signal.
std::atomic<bool> stop_requested = false;

ScopedSignals catch_stop_signals() {
  stop_requested = false;
  return {{SIGINT, SIGTERM, SIGHUP}, [](int /*signal*/) { stop_requested = true; }};
}

}  // namespace

ScopedSignals::ScopedSignals(std::initializer_list<int> signals, void (*handler)(int)) {
  struct sigaction action {};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  for (const int signal : signals) {
    struct sigaction previous {};
    ::sigaction(signal, nullptr, &previous);
    if (previous.sa_handler == SIG_IGN) continue;
    previous_.emplace_back(signal, previous);
    ::sigaction(signal, &action, nullptr);
  }
}

ScopedSignals::~ScopedSignals() {
  for (const auto& [signal, previous] : previous_) ::sigaction(signal, &previous, nullptr);
}

StopRequests::StopRequests() : signals_(catch_stop_signals()) {}

bool StopRequests::received() { return stop_requested; }

}  // namespace reloom::cli
