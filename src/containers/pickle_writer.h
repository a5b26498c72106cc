#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "containers/pickle_opcodes.h"
#include "tensor/box.h"

namespace reloom::pickle {

// Writes protocol 2, using only opcodes that torch.load(weights_only=True) accepts.
class Writer {
 public:
  // Where a value that recurs is in the memo, once it has been written.
  using Slot = std::optional<std::uint32_t>;

  Writer();

  // For an opcode without an operand.
  void op(Op code) { bytes_.push_back(static_cast<char>(code)); }
  void boolean(bool value) { op(value ? Op::kNewTrue : Op::kNewFalse); }
  void integer(int64_t value);
  void unsigned_integer(std::uint64_t value);
  void real(double value);
  void text(std::string_view value);
  void global(std::string_view module, std::string_view name);
  void tuple(const Dims& values);

  // Calls `write` for one value the first time, and refers to that value from then on.
  template <typename Write>
  void shared(Slot& slot, const Write& write) {
    if (slot) return memo_op(Op::kBinGet, Op::kLongBinGet, *slot);
    write();
    slot = memo_size_++;
    memo_op(Op::kBinPut, Op::kLongBinPut, *slot);
  }

  std::string finish() &&;

 private:
  void op(Op code, std::uint64_t operand, size_t width);
  void memo_op(Op narrow, Op wide, std::uint32_t index);

  std::string bytes_;
  std::uint32_t memo_size_ = 0;
};

}  // namespace reloom::pickle
