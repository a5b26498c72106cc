#include "containers/pickle_reader.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "containers/bytes.h"
#include "containers/pickle_opcodes.h"

namespace reloom::pickle {
namespace {

constexpr size_t kMaxStack = size_t{1} << 22;
constexpr size_t kMaxOpenMarks = 10'000;
constexpr size_t kMaxLength = size_t{1} << 30;  // Of a string or a collection.
constexpr size_t kMemoPage = 256;

struct Instruction {
  Op op;
  std::string_view operand;
};

std::string_view take_operand(Op op, ByteReader& input) {
  switch (op) {
    case Op::kProto:
    case Op::kBinInt1:
    case Op::kBinGet:
    case Op::kBinPut:
      return input.take(1);
    case Op::kBinInt2:
      return input.take(2);
    case Op::kBinInt:
    case Op::kLongBinGet:
    case Op::kLongBinPut:
      return input.take(4);
    case Op::kBinFloat:
    case Op::kFrame:
      return input.take(8);
    case Op::kShortBinBytes:
    case Op::kShortBinString:
    case Op::kShortBinUnicode:
    case Op::kLong1:
      return input.take(input.number(1));
    case Op::kBinBytes:
    case Op::kBinString:
    case Op::kBinUnicode:
    case Op::kLong4:
      return input.take(input.number(4));
    case Op::kBinBytes8:
    case Op::kBinUnicode8:
    case Op::kByteArray8:
      return input.take(input.number(8));
    case Op::kGlobal: {
      // Two lines. If one has no end, npos asks for more than there is.
      const size_t first = input.rest().find('\n');
      const std::string_view lines = input.take(input.rest().find('\n', first + 1));
      input.take(1);
      return lines;
    }
    default:
      return {};
  }
}

Instruction next_instruction(ByteReader& input) {
  const auto op = static_cast<Op>(input.number(1));
  return {op, take_operand(op, input)};
}

std::uint32_t checked_length(size_t length) {
  if (length > kMaxLength) fail("the pickle holds a value of more than {} items", kMaxLength);
  return static_cast<std::uint32_t>(length);
}

Value make_value(Kind kind, int64_t integer = 0) {
  Value value;
  value.kind = kind;
  value.integer = integer;
  return value;
}

Value make_string(Kind kind, std::string_view bytes) {
  Value value = make_value(kind);
  value.size = checked_length(bytes.size());
  value.characters = bytes.data();
  return value;
}

Value make_signed(std::string_view bytes) {
  if (bytes.size() > 8) return make_string(Kind::kBigInt, bytes);
  if (bytes.empty()) return make_value(Kind::kInt);
  const size_t spare_bits = 64 - 8 * bytes.size();
  return make_value(Kind::kInt,
                    static_cast<int64_t>(little_endian(bytes) << spare_bits) >> spare_bits);
}

Value make_float(std::string_view big_endian) {
  Value value = make_value(Kind::kFloat);
  value.real = std::bit_cast<double>(__builtin_bswap64(little_endian(big_endian)));
  return value;
}

// The stack machine that a pickle drives, with descriptions in place of objects.
class Machine {
 public:
  Machine(std::string_view bytes, Arena& arena, std::vector<Value>& ids, const Shortcut& shortcut)
      : input_(bytes, "the pickle"),
        size_(bytes.size()),
        arena_(arena),
        ids_(ids),
        shortcut_(shortcut) {}

  Value run() {
    Instruction next = next_instruction(input_);
    if (next.op != Op::kProto || next.operand[0] < 2 || next.operand[0] > 5) {
      fail("not a pickle of protocol 2 to 5");
    }
    bool building = true;
    while ((next = next_instruction(input_)).op != Op::kStop) {
      if (building && at_shortcut(next)) {
        execute(Op::kSetItems, {});
        execute(Op::kBuild, {});
        building = false;
      }
      if (building) execute(next.op, next.operand);
    }
    if (!input_.rest().empty()) damaged("more bytes follow its end");
    if (stack_.size() != 1 || !marks_.empty()) damaged("it does not hold exactly one value");
    return stack_.front();
  }

 private:
  [[noreturn]] void damaged(std::string_view why) const {
    fail("the pickle is damaged near byte {}: {}", size_ - input_.rest().size(), why);
  }

  // While the root's attributes are read, the stack is: root, dict, mark, key, value, key...
  [[nodiscard]] bool at_shortcut(const Instruction& next) const {
    if (marks_.size() != 1 || marks_[0] != 2 || stack_.size() % 2 != 0) return false;
    if (next.op != Op::kShortBinUnicode && next.op != Op::kBinUnicode) return false;
    if (shortcut_.unused.empty() || next.operand != shortcut_.unused) return false;
    constexpr size_t kFurthest = 64;
    for (size_t i = 2; i < std::min(stack_.size(), kFurthest); i += 2) {
      if (stack_[i].kind == Kind::kText && stack_[i].as_text() == shortcut_.needed) return true;
    }
    return false;
  }

  // In registers: loading a just stored Instruction whole stalls for half of this function's time.
  void execute(Op op, std::string_view operand) {
    switch (op) {
      case Op::kFrame:
        return;
      case Op::kMark:
        if (marks_.size() == kMaxOpenMarks) damaged("it is nested too deep");
        return marks_.push_back(stack_.size());
      case Op::kPop:
        return drop(1);
      case Op::kPopMark:
        return drop(close_mark());
      case Op::kDup:
        return push(top(1)[0]);
      case Op::kNone:
        return push({});
      case Op::kNewTrue:
      case Op::kNewFalse:
        return push(make_value(Kind::kBool, op == Op::kNewTrue ? 1 : 0));
      case Op::kBinInt1:
      case Op::kBinInt2:
        return push(make_value(Kind::kInt, static_cast<int64_t>(little_endian(operand))));
      case Op::kBinInt:
      case Op::kLong1:
      case Op::kLong4:
        return push(make_signed(operand));
      case Op::kBinFloat:
        return push(make_float(operand));
      case Op::kShortBinUnicode:
      case Op::kBinUnicode:
      case Op::kBinUnicode8:
      case Op::kShortBinString:
      case Op::kBinString:
        return push(make_string(Kind::kText, operand));
      case Op::kShortBinBytes:
      case Op::kBinBytes:
      case Op::kBinBytes8:
      case Op::kByteArray8:
        return push(make_string(Kind::kBytes, operand));
      case Op::kEmptyTuple:
        return gather(Kind::kTuple, 0);
      case Op::kTuple1:
        return gather(Kind::kTuple, 1);
      case Op::kTuple2:
        return gather(Kind::kTuple, 2);
      case Op::kTuple3:
        return gather(Kind::kTuple, 3);
      case Op::kTuple:
      case Op::kFrozenSet:
        return gather(Kind::kTuple, close_mark());
      case Op::kBinPersId:
        return gather_persistent_id();
      case Op::kEmptyList:
      case Op::kEmptySet:
        return push_empty(Kind::kList);
      case Op::kEmptyDict:
        return push_empty(Kind::kDict);
      case Op::kAppend:
        return extend(Kind::kList, 1);
      case Op::kAppends:
      case Op::kAddItems:
        return extend(Kind::kList, close_mark());
      case Op::kSetItem:
        return extend(Kind::kDict, 2);
      case Op::kSetItems:
        return extend(Kind::kDict, close_mark());
      case Op::kGlobal:
        push(make_string(Kind::kText, operand.substr(0, operand.find('\n'))));
        push(make_string(Kind::kText, operand.substr(operand.find('\n') + 1)));
        return gather_global();
      case Op::kStackGlobal:
        return gather_global();
      case Op::kNewObjEx:
        gather(Kind::kTuple, 2);  // The arguments become the pair (positional, keyword).
        return instantiate();
      case Op::kReduce:
      case Op::kNewObj:
        return instantiate();
      case Op::kBuild:
        return set_state();
      case Op::kMemoize:
        return remember(memo_size_);
      case Op::kBinPut:
      case Op::kLongBinPut:
        return remember(little_endian(operand));
      case Op::kBinGet:
      case Op::kLongBinGet:
        return recall(little_endian(operand));
      default:
        damaged(fmt::format("the opcode 0x{:02x} is not supported", static_cast<int>(op)));
    }
  }

  void push(Value value) {
    if (stack_.size() == kMaxStack) damaged("too many values are pending");
    stack_.push_back(value);
  }

  [[nodiscard]] std::span<const Value> top(size_t count) const {
    const size_t floor = marks_.empty() ? 0 : marks_.back();
    if (count > stack_.size() - floor) damaged("an opcode lacks its operands");
    return std::span(stack_).last(count);
  }

  void drop(size_t count) { stack_.resize(stack_.size() - top(count).size()); }

  // The number of values above it.
  size_t close_mark() {
    if (marks_.empty()) damaged("a collection has no start");
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void gather(Kind kind, size_t count) {
    auto* elements = arena_.make<Value>(count);
    std::ranges::copy(top(count), elements);
    Value value = make_value(kind);
    value.size = checked_length(count);
    value.elements = elements;
    drop(count);
    push(value);
  }

  void gather_global() {
    for (const Value& part : top(2)) {
      if (part.kind != Kind::kText) damaged("a global's name is not a string");
    }
    gather(Kind::kGlobal, 2);
  }

  void gather_persistent_id() {
    if (ids_.size() == kMaxStack) fail("the pickle refers to more than {} storages", kMaxStack);
    gather(Kind::kPersistentId, 1);
    ids_.push_back(stack_.back());
  }

  void push_empty(Kind kind) {
    Value value = make_value(kind);
    value.sequence = arena_.make<Sequence>();
    push(value);
  }

  Sequence& sequence_of(const Value& owner, Kind kind) {
    if (owner.kind == kind) return *owner.sequence;
    if (owner.kind != Kind::kInstance) damaged("items are added to " + owner.describe());
    Instance::Contents*& contents = owner.instance->contents;
    if (contents == nullptr) contents = arena_.make<Instance::Contents>();
    return kind == Kind::kList ? contents->items : contents->entries;
  }

  void extend(Kind kind, size_t count) {
    if (kind == Kind::kDict && count % 2 != 0) damaged("a key has no value");
    Sequence& sequence = sequence_of(top(count + 1)[0], kind);
    const std::uint32_t size = checked_length(sequence.size + count);
    if (size > sequence.capacity) {
      sequence.capacity = std::max(size, 2 * sequence.capacity);
      auto* larger = arena_.make<Value>(sequence.capacity);
      std::ranges::copy(sequence.view(), larger);
      sequence.values = larger;
    }
    std::ranges::copy(top(count), sequence.values + sequence.size);
    sequence.size = size;
    drop(count);
  }

  void instantiate() {
    const std::span<const Value> call = top(2);
    if (call[1].kind != Kind::kTuple) damaged("a call's arguments are not a tuple");
    Value value = make_value(Kind::kInstance);
    value.instance = arena_.make<Instance>();
    value.instance->callable = call[0];
    value.instance->arguments = call[1];
    drop(2);
    push(value);
  }

  void set_state() {
    const std::span<const Value> pair = top(2);
    if (pair[0].kind != Kind::kInstance) damaged("attributes are set on " + pair[0].describe());
    pair[0].instance->state = pair[1];
    drop(1);
  }

  // Python numbers entries in order, so the memo is an array. Python 2 started at 1.
  void remember(size_t index) {
    if (index > std::max<size_t>(memo_size_, 1)) damaged("a memo entry is out of order");
    memo_size_ = std::max(memo_size_, index + 1);
    if (memo_.size() * kMemoPage < memo_size_) memo_.push_back(memo_pages_.make<Value>(kMemoPage));
    memo_[index / kMemoPage][index % kMemoPage] = top(1)[0];
  }

  void recall(size_t index) {
    if (index >= memo_size_) damaged("it refers to a memo entry that was never made");
    push(memo_[index / kMemoPage][index % kMemoPage]);
  }

  ByteReader input_;
  size_t size_;
  Arena& arena_;
  std::vector<Value>& ids_;
  Shortcut shortcut_;
  std::vector<Value> stack_;
  std::vector<size_t> marks_;
  Arena memo_pages_;  // Apart from the values, so that it is freed as soon as parsing ends.
  std::vector<Value*> memo_;
  size_t memo_size_ = 0;
};

}  // namespace

Document::Document(std::string bytes, const Shortcut& shortcut)
    : bytes_(std::move(bytes)), root_(Machine(bytes_, arena_, persistent_ids_, shortcut).run()) {}

std::string_view take_pickle(std::string_view& bytes) {
  ByteReader input(bytes, "the pickle");
  while (next_instruction(input).op != Op::kStop) {
  }
  const std::string_view taken = bytes.substr(0, bytes.size() - input.rest().size());
  bytes = input.rest();
  return taken;
}

}  // namespace reloom::pickle
