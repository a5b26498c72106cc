#pragma once

#include <csignal>
#include <initializer_list>
#include <utility>
#include <vector>

namespace reloom::cli {

// Sets the handler of some signals until the end of the scope. A signal that was being ignored, as
// under nohup, stays ignored.
class ScopedSignals {
 public:
  ScopedSignals(std::initializer_list<int> signals, void (*handler)(int));
  ScopedSignals(const ScopedSignals&) = delete;
  ScopedSignals& operator=(const ScopedSignals&) = delete;
  ~ScopedSignals();

 private:
  std::vector<std::pair<int, struct sigaction>> previous_;
};

// While one of these lives, SIGINT, SIGTERM and SIGHUP ask for an orderly stop.
class StopRequests {
 public:
  StopRequests();
  static bool received();

 private:
  ScopedSignals signals_;
};

}  // namespace reloom::cli
