#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace reloom {

// Escapes control characters and invalid UTF-8, so that the text cannot drive a terminal.
// Applying it twice changes nothing.
std::string printable(std::string_view text);

// One word for a POSIX shell.
std::string shell_quote(std::string_view word);

std::string join(std::span<const std::string> parts, std::string_view separator);

// The first few names, and how many more there are.
std::string list_some(std::span<const std::string> names);

// "0-3, 7".
std::string list_ranges(std::span<const std::int64_t> numbers);

// Without white space at either end, or a leading byte order mark.
std::string_view trim(std::string_view text);

// Decimal digits only.
std::optional<std::int64_t> parse_count(std::string_view text);

// "5GB", "1.5 GiB", "512M" or a plain number of bytes.
std::int64_t parse_size(std::string_view text);

// "13.8 GB".
std::string format_size(std::int64_t bytes);

}  // namespace reloom
