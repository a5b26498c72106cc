#pragma once

#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <string_view>

namespace reloom::cli {

// Thrown when the reader of stdout has gone, as `head` does. It deserves no message.
class ClosedPipe : public std::exception {};

// To stdout, for text that we made ourselves. A failed write throws.
void print_verbatim(std::string_view text);
// To stdout, escaped, so that it may quote a stranger's file.
void print_line(std::string_view text);

// A label and its value, unless that is empty.
void print_row(std::string_view label, std::string_view value);

// To stderr, whose failures have nowhere to be reported.
void write_stderr(std::string_view text);
// One line to stderr, with `text` escaped.
void print_message(std::string_view label, std::string_view text);

// Words that a POSIX shell reads back as they are.
std::string shell_words(std::span<const std::string> words);

// "20,914,757,184".
std::string with_commas(std::int64_t count);
// "1 file", "1,024 files".
std::string count_of(std::int64_t count, std::string_view noun);

}  // namespace reloom::cli
