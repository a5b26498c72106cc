// The index of a distributed checkpoint, put beside real records. If it opens, weights are read.
#include "harness.h"
#include "open/open.h"
#include "save/tensor_reader.h"

namespace reloom::fuzz {
namespace {

struct Saved {
  fs::path folder;
  fs::path config;
};

Saved copy_of(const char* name, const char* folder, const char* config) {
  const fs::path fixtures = RELOOM_FIXTURES;
  fs::copy(fixtures / folder, scratch() / name, fs::copy_options::recursive);
  return {scratch() / name, fixtures / config};
}

}  // namespace

void run(const std::string& input) {
  static const Saved megatron =
      copy_of("megatron", "megatron/qwen3moe_localspec_tp2_ep2/megatron/iter_0000007",
              "megatron/qwen3moe_localspec_tp2_ep2/hf");
  static const Saved automodel =
      copy_of("automodel", "hf/automodel-gpt-oss/dcp-ep2/model", "hf/automodel-gpt-oss/hf");
  const Saved& saved = input.find("decoder.") == std::string::npos ? automodel : megatron;
  put_file(saved.folder / ".metadata", input);
  tolerate([&] {
    const Checkpoint checkpoint = open_checkpoint(saved.folder, {.config = saved.config});
    TensorReader reader(checkpoint, {.layout = "hf"});
    Runner runner({.threads = 1});
    reader.read(input.size() % reader.size(), runner);
  });
}

}  // namespace reloom::fuzz
