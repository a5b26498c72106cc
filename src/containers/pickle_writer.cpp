#include "containers/pickle_writer.h"

#include <bit>
#include <utility>

#include "containers/bytes.h"

namespace reloom::pickle {

Writer::Writer() { op(Op::kProto, 2, 1); }

void Writer::op(Op code, std::uint64_t operand, size_t width) {
  op(code);
  append_little_endian(bytes_, operand, width);
}

void Writer::memo_op(Op narrow, Op wide, std::uint32_t index) {
  if (std::in_range<std::uint8_t>(index)) return op(narrow, index, 1);
  op(wide, index, 4);
}

void Writer::integer(int64_t value) {
  const auto bits = static_cast<std::uint64_t>(value);
  if (std::in_range<std::uint8_t>(value)) return op(Op::kBinInt1, bits, 1);
  if (std::in_range<std::uint16_t>(value)) return op(Op::kBinInt2, bits, 2);
  if (std::in_range<std::int32_t>(value)) return op(Op::kBinInt, bits, 4);
  op(Op::kLong1, 8, 1);
  append_little_endian(bytes_, bits, 8);
}

void Writer::unsigned_integer(std::uint64_t value) {
  if (std::in_range<int64_t>(value)) return integer(static_cast<int64_t>(value));
  op(Op::kLong1, 9, 1);
  append_little_endian(bytes_, value, 8);
  bytes_.push_back('\0');  // The sign.
}

void Writer::real(double value) {
  op(Op::kBinFloat, __builtin_bswap64(std::bit_cast<std::uint64_t>(value)), 8);
}

void Writer::text(std::string_view value) {
  if (!std::in_range<std::uint32_t>(value.size())) fail("a string is too long to pickle");
  if (!is_utf8(value)) fail("'{}' is not valid UTF-8", value);
  op(Op::kBinUnicode, value.size(), 4);
  bytes_ += value;
}

void Writer::global(std::string_view module, std::string_view name) {
  op(Op::kGlobal);
  for (const std::string_view line : {module, name}) {
    // What followed a line break would be read as opcodes.
    if (line.empty() || line.find('\n') != std::string_view::npos) {
      fail("'{}.{}' is not a Python name", module, name);
    }
    bytes_ += line;
    bytes_ += '\n';
  }
}

void Writer::tuple(const Dims& values) {
  op(Op::kMark);
  for (const int64_t value : values) integer(value);
  op(Op::kTuple);
}

std::string Writer::finish() && {
  op(Op::kStop);
  return std::move(bytes_);
}

}  // namespace reloom::pickle
