#include "cli/output.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

namespace reloom::cli {
namespace {

// On failure, errno tells why.
bool write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(descriptor, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(static_cast<size_t>(written));
    } else if (errno == EAGAIN) {
      // Some launchers hand over a non-blocking pipe.
      pollfd writable{.fd = descriptor, .events = POLLOUT, .revents = 0};
      ::poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

}  // namespace

void print_verbatim(std::string_view text) {
  if (write_all(STDOUT_FILENO, text)) return;
  if (errno == EPIPE) throw ClosedPipe();
  fail_system("write to", "standard output");
}

void print_line(std::string_view text) { print_verbatim(printable(text) + "\n"); }

void print_row(std::string_view label, std::string_view value) {
  if (!value.empty()) print_line(fmt::format("{:<15} {}", label, value));
}

void write_stderr(std::string_view text) { write_all(STDERR_FILENO, text); }

void print_message(std::string_view label, std::string_view text) {
  write_stderr(fmt::format("{}{}\n", label, printable(text)));
}

std::string shell_words(std::span<const std::string> words) {
  std::vector<std::string> quoted;
  for (const std::string& word : words) quoted.push_back(shell_quote(word));
  return join(quoted, " ");
}

std::string with_commas(std::int64_t count) {
  std::string digits = std::to_string(count);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

std::string count_of(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", with_commas(count), noun, count == 1 ? "" : "s");
}

}  // namespace reloom::cli
