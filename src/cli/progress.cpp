#include "cli/progress.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/text.h"
#include "cli/output.h"

namespace reloom::cli {
namespace {

int terminal_columns() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string clock_time(std::int64_t seconds) {
  if (seconds < 3600) return fmt::format("{}:{:02}", seconds / 60, seconds % 60);
  return fmt::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

}  // namespace

std::string progress_line(std::int64_t done, std::int64_t total, double seconds, int columns) {
  // The most that the figures take, so that the bar keeps its width as they change.
  constexpr int kFiguresWidth = 58;
  constexpr int kWidestBar = 30;
  const double share =
      total > 0 ? std::clamp(static_cast<double>(done) / static_cast<double>(total), 0.0, 1.0) : 1;
  std::string line;
  if (const int width = std::min(columns - kFiguresWidth, kWidestBar); width > 0) {
    line = fmt::format("[{:{}}] ", std::string(static_cast<size_t>(share * width), '='), width);
  }
  line += fmt::format("{:3}%  {} of {}", static_cast<int>(share * 100), format_size(done),
                      format_size(total));
  if (done > 0 && seconds > 0) {
    line += fmt::format("  {}/s  {} left",
                        format_size(std::llround(static_cast<double>(done) / seconds)),
                        clock_time(std::llround(seconds * (1 - share) / share)));
  }
  // A line that wraps cannot be redrawn.
  return line.substr(0, static_cast<size_t>(columns - 1));
}

ProgressBar::~ProgressBar() {
  if (next_draw_ != start_) write_stderr("\r\x1b[K");
}

bool ProgressBar::possible() {
  const char* terminal = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) == 1 &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

void ProgressBar::update(std::int64_t done, std::int64_t total) {
  const Clock::time_point now = Clock::now();
  if (now < next_draw_) return;
  next_draw_ = now + std::chrono::milliseconds(100);
  const std::chrono::duration<double> elapsed = now - start_;
  write_stderr("\r" + progress_line(done, total, elapsed.count(), terminal_columns()) + "\x1b[K");
}

}  // namespace reloom::cli
