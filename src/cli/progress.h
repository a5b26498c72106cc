#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace reloom::cli {

// "[=====     ]  50%  1.0 GB of 2.0 GB  250.0 MB/s  0:04 left", in fewer than `columns` columns.
std::string progress_line(std::int64_t done, std::int64_t total, double seconds, int columns);

// Draws on stderr, and wipes its line at the end of the scope.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // Whether stderr is a terminal that can redraw a line.
  static bool possible();
  void update(std::int64_t done, std::int64_t total);

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_draw_ = start_;
};

}  // namespace reloom::cli
