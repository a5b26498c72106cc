// A live model is arranged like a release before any of its values can be read.

#include <algorithm>
#include <memory>
#include <utility>

#include "open/open.h"
#include "save/arrangement.h"
#include "support/testing.h"

namespace reloom {
namespace {

class Unreadable final : public Blob {
 public:
  explicit Unreadable(int64_t size) : Blob("another rank", size) {}

 private:
  void read_checked(int64_t /*offset*/, std::span<std::byte> /*out*/) const override {
    fail("a value was read");
  }
};

Checkpoint unreadable_in_bf16(Checkpoint checkpoint) {
  const Target decoded{.layout = "transformers", .dtype = "bf16"};
  const Layout layout = Arrangement(checkpoint, decoded).layout();
  Container container;
  for (const StoredTensor& tensor : layout) {
    const auto blob = std::make_shared<Unreadable>(2 * volume(tensor.shape));
    container[tensor.name] = {
        DType::kBF16, tensor.shape, {{Box::whole(tensor.shape), blob, 0, blob->size()}}};
  }
  checkpoint.source =
      std::make_shared<Source>(checkpoint.source->shared_model(), layout, std::move(container));
  return checkpoint;
}

TEST(Like, ArrangingReadsNoValues) {
  const Checkpoint release = open_checkpoint(fixture("hf/gpt-oss-mxfp4"), {});
  const Checkpoint live = unreadable_in_bf16(release);
  const Arrangement arrangement(live, {.layout = "hf"}, &release);

  const Container& stored = release.source->container();
  ASSERT_EQ(arrangement.tensors().size(), stored.size());
  EXPECT_TRUE(std::ranges::any_of(arrangement.tensors(), &OutputTensor::encodes));
  for (const OutputTensor& tensor : arrangement.tensors()) {
    EXPECT_EQ(tensor.dtype, stored.at(tensor.name()).dtype) << tensor.name();
    EXPECT_EQ(tensor.shape(), stored.at(tensor.name()).shape) << tensor.name();
    EXPECT_EQ(tensor.released != nullptr, tensor.encodes) << tensor.name();
  }
}

}  // namespace
}  // namespace reloom
