// A tensor with a shift stores each value plus that.

#include <cstring>

#include "layouts/hf.h"
#include "live/exchange.h"
#include "live/shard_io.h"
#include "open/sample.h"
#include "plan/executor.h"
#include "save/tensor_reader.h"
#include "source/replicas.h"
#include "support/tensors.h"
#include "support/testing.h"

namespace reloom {
namespace {

using Floats = std::vector<float>;

std::byte* bytes_of(Floats& values) { return reinterpret_cast<std::byte*>(values.data()); }

Floats read(const Source& source, const OutputTensor& tensor) {
  EXPECT_EQ(tensor.dtype, DType::kF32) << tensor.name();
  Floats values(static_cast<size_t>(volume(tensor.stored->shape)));
  CheckedReader reader(source);
  Runner runner({.threads = 1});
  read_tensor(reader, tensor, bytes_of(values), runner);
  return values;
}

Floats read(const Source& source, const StoredTensor& stored) {
  return read(source, OutputTensor{&stored, DType::kF32});
}

Floats plus(Floats values, float shift) {
  for (float& value : values) value += shift;
  return values;
}

// The final norm is shifted, and so are experts that are transposed and alternate.
class Shift : public testing::Test {
 protected:
  static constexpr std::string_view kNorm = "model.norm.weight";

  Shift() {
    for (StoredTensor& tensor : layout_) {
      if (tensor.name == kNorm || tensor.name.ends_with("gate_up_proj")) tensor.shift = -1;
    }
    container_ = written(*plain_.source);
  }

  [[nodiscard]] Container written(const Source& source) const {
    Container container;
    for (const StoredTensor& tensor : layout_) {
      container[tensor.name] = tensor_of(DType::kF32, tensor.shape, read(source, tensor));
    }
    return container;
  }

  [[nodiscard]] Checkpoint shifted() const {
    Checkpoint checkpoint = plain_;
    checkpoint.source = std::make_shared<Source>(model_, layout_, container_);
    return checkpoint;
  }

  StoredTensor& norm() { return *std::ranges::find(layout_, kNorm, &StoredTensor::name); }

  Checkpoint plain_ = sample_checkpoint({.model = "tiny-gpt-oss", .layers = 1});
  std::shared_ptr<const Model> model_ = std::make_shared<Model>(plain_.model());
  Layout layout_ = hf_layout(*model_);
  Container container_;
};

TEST_F(Shift, AnOutputAppliesItInF32WhateverTheDtype) {
  const Layout unshifted = hf_layout(*model_);
  for (const std::optional<DType> dtype : {std::optional<DType>(), {DType::kBF16}}) {
    for (size_t index = 0;
         const OutputTensor& tensor : output_tensors(*plain_.source, layout_, dtype)) {
      const Floats values = read(*plain_.source, unshifted[index++]);
      if (tensor.stored->shift == 0) {
        EXPECT_EQ(tensor.dtype, DType::kBF16);
      } else {
        EXPECT_EQ(read(*plain_.source, tensor), plus(values, -1)) << tensor.name();
      }
    }
  }
}

TEST_F(Shift, ASourceUndoesItInEveryLayoutAndDtype) {
  for (const Target& target : {Target{.layout = "hf", .dtype = "bf16"},
                               {.layout = "megatron", .dtype = "bf16"},
                               {.layout = "hf", .dtype = "f16"}}) {
    TensorReader found(shifted(), target);
    TensorReader expected(plain_, target);
    Runner runner({.threads = 1});
    for (size_t index = 0; index < found.size(); ++index) {
      const OutputTensor& tensor = found.tensors()[index];
      // The sum drops the sign of zero.
      const auto bits_of = [&](TensorReader& reader) {
        std::vector<std::uint16_t> bits(static_cast<size_t>(volume(tensor.stored->shape)));
        std::memcpy(bits.data(), reader.read(index, runner).data.get(), 2 * bits.size());
        std::ranges::replace(bits, 0x8000, 0);
        return bits;
      };
      EXPECT_EQ(bits_of(found), bits_of(expected)) << tensor.name();
    }
  }
}

TEST_F(Shift, StoredBf16KeepsItsBitsUnlessADtypeIsAskedFor) {
  // 2^-20, which 1 + x would keep in f32 and lose in bf16, and 2^-30, which even f32 would lose.
  std::vector<std::uint16_t> bits(64, 0x3580);
  bits[1] = 0x3080;
  container_[norm().name] = tensor_of(DType::kBF16, {64}, bits);
  const Checkpoint checkpoint = shifted();
  StoredTensor value = norm();
  value.shift = 0;
  EXPECT_EQ(read(*checkpoint.source, plain_output_tensor(*checkpoint.source, value, {}))[0],
            1 + 0x1p-20F);
  EXPECT_EQ(read(*checkpoint.source, norm())[1], 0x1p-30F);
}

TEST_F(Shift, ReplicasAreComparedByTheirValues) {
  StoredTensor copy = norm();
  copy.name = "copy";
  copy.shift = 0;
  copy.replica = true;
  const Floats values = read(*plain_.source, copy);
  layout_.push_back(copy);
  const auto check = [&](const Floats& held) {
    container_["copy"] = tensor_of(DType::kF32, copy.shape, held);
    const Checkpoint checkpoint = shifted();
    CheckedReader reader(*checkpoint.source);
    Runner runner({.threads = 1});
    check_replicas(reader, runner);
  };
  check(values);
  EXPECT_THAT([&] { check(plus(values, -1)); }, fails_with("their values differ"));
}

TEST_F(Shift, ALiveModelIsLoadedWithIt) {
  const Shard shard{layout_, std::vector(layout_.size(), DType::kF32)};
  Floats loaded(64);
  Runner runner({.threads = 1});
  ShardLoader(plain_.source, *model_, shard)
      .read(static_cast<size_t>(&norm() - layout_.data()),
            std::as_writable_bytes(std::span(loaded)), runner);
  EXPECT_EQ(loaded, read(*plain_.source, norm()));
}

TEST_F(Shift, ALiveModelIsCopiedAndDigestedByItsValues) {
  const Layout unshifted = hf_layout(*model_);
  const std::array shards = {LabelledShard{
      "rank 0", std::make_shared<Shard>(Shard{layout_, std::vector(layout_.size(), DType::kF32)})}};
  const Exchange exchange({model_, plain_}, shards, {.layout = "hf"}, kMiB, false);
  const auto flat = [](Floats& values) {
    return FlatBuffer{std::as_writable_bytes(std::span(values)), DType::kF32};
  };
  const auto digest = [&](const StoredTensor& tensor, Floats values) {
    std::uint64_t sum = 0;
    for (const ShardPart& part : parts_of(*model_, tensor)) sum += digest_part(part, flat(values));
    return sum;
  };
  std::vector<Floats> held(layout_.size());
  std::vector<FlatBuffer> sources(layout_.size());
  for (size_t index = 0; index < layout_.size(); ++index) {
    sources[index] = flat(held[index] = read(*plain_.source, layout_[index]));
  }
  for (size_t index = 0; index < layout_.size(); ++index) {
    SCOPED_TRACE(layout_[index].name);
    const Floats values = read(*plain_.source, unshifted[index]);
    Floats direct(values.size());
    Floats sent(values.size());
    const Message message = exchange.messages(index).at(0);
    run_copies(message.direct, sources, flat(direct));
    run_copies(message.pack, sources, flat(sent));
    EXPECT_EQ(direct, values);
    EXPECT_EQ(sent, values);
    EXPECT_FALSE(message.as_stored && layout_[index].shift != 0);
    EXPECT_EQ(digest(layout_[index], held[index]), digest(unshifted[index], values));
  }
}

}  // namespace
}  // namespace reloom
