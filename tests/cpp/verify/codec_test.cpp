// Codecs in the executor: encoded, copied and kept in any form of tensor and any size of task.

#include <cmath>
#include <cstring>
#include <map>
#include <random>
#include <tuple>

#include "base/json.h"
#include "codecs/mxfp4.h"
#include "codecs/registry.h"
#include "containers/safetensors.h"
#include "layouts/hf.h"
#include "open/open.h"
#include "open/sample.h"
#include "plan/executor.h"
#include "save/save.h"
#include "save/tensor_reader.h"
#include "support/tensors.h"
#include "support/testing.h"
#include "verify/repair.h"

namespace reloom {
namespace {

using Floats = std::vector<float>;
using Tensors = std::map<std::string, std::string>;  // Bytes by name.

constexpr const char* kInt4 = "int4:group=16,asymmetric";
constexpr std::string_view kQuery = "model.layers.0.self_attn.q_proj.weight";

template <typename T>
std::vector<T> as(const std::string& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

Tensors bytes_in(const Container& container) {
  Tensors tensors;
  for (const auto& [name, tensor] : container) {
    const Chunk& chunk = tensor.chunks.front();
    tensors[name] = chunk.blob->read_string(chunk.offset, chunk.length);
  }
  return tensors;
}

Tensors stored(const Checkpoint& checkpoint) { return bytes_in(checkpoint.source->container()); }

Tensors streamed(const Checkpoint& checkpoint, const Target& target) {
  TensorReader reader(checkpoint, target);
  Runner runner({.threads = 2});
  Tensors tensors;
  // Backwards, so that a tensor's last plane is asked for first.
  for (size_t index = reader.size(); index-- > 0;) {
    const Tensor tensor = reader.read(index, runner);
    const OutputTensor& output = reader.tensors()[index];
    tensors[tensor.info.name] = {reinterpret_cast<const char*>(tensor.data.get()),
                                 static_cast<size_t>(output.bytes(output.stored->shape))};
  }
  return tensors;
}

Tensors decoded(const Checkpoint& checkpoint) {
  return streamed(checkpoint, {.layout = "hf", .dtype = "f32"});
}

Floats values_of(const Source& source, StoredTensor tensor) {
  tensor.codec = nullptr;
  Floats values(static_cast<size_t>(volume(tensor.shape)));
  CheckedReader reader(source);
  Runner runner({.threads = 1});
  read_tensor(reader, plain_output_tensor(source, tensor, DType::kF32),
              reinterpret_cast<std::byte*>(values.data()), runner);
  return values;
}

// By plain loops, for a model in f32.
Floats int4_values(const Tensors& tensors, const std::string& name) {
  const auto codes = as<std::uint32_t>(tensors.at(name + "_packed"));
  const auto scales = as<float>(tensors.at(name + "_scale"));
  const auto zeros = as<std::uint32_t>(tensors.at(name + "_zero_point"));
  const auto shape = as<int64_t>(tensors.at(name + "_shape"));
  Floats values;
  for (int64_t at = 0; at < shape[0] * shape[1]; ++at) {
    const int64_t row = at / shape[1];
    const auto zero = zeros.at((row / 8 * shape[1] + at % shape[1]) / 16) >> (row % 8 * 4) & 15;
    const auto code = codes.at(at / 8) >> (at % 8 * 4) & 15;
    values.push_back((static_cast<float>(code) - static_cast<float>(zero)) * scales.at(at / 16));
  }
  return values;
}

CodecPtr named(const std::string& scheme) {
  return find_encoder(parse_scheme(scheme), Json::object(), false);
}

class Codecs : public testing::Test {
 protected:
  // One layer, as a sample has it, with some sizes changed.
  Checkpoint sample(const std::string& preset, const Json& changes = Json::object()) {
    Json config = *sample_checkpoint({.model = preset, .layers = 1}).config;
    config.update(changes);
    const fs::path path = fresh();
    write_file(path, json_text(config), false);
    return sample_checkpoint({.model = path.string()});
  }

  Checkpoint saved(const Checkpoint& checkpoint, const Target& target) {
    report_ = save_checkpoint(checkpoint, fresh(), target, {.fsync = false}, {.threads = 2});
    return open_checkpoint(report_.path, {});
  }

  // Any layout, as one file in a new folder. Its tasks have about `band` bytes.
  fs::path write(const Source& source, const Layout& layout, int64_t band = kMiB,
                 const Source* release = nullptr) {
    std::vector<OutputTensor> tensors = output_tensors(source, layout, std::nullopt);
    for (OutputTensor& tensor : tensors) {
      const Piece& first = tensor.stored->pieces.front();
      if (release == nullptr || !tensor.encodes) continue;
      tensor.released = release->fragments(first.parameter, first.region[kExpert].begin)[0].coded;
    }
    std::vector<SafetensorsEntry> entries;
    encoded_.clear();
    for (const OutputTensor& tensor : tensors) {
      const Dims shape = tensor.shape();
      entries.push_back({tensor.name(), tensor.dtype, {shape.begin(), shape.end()}});
      if (tensor.encodes && tensor.plane == 0) encoded_.push_back(tensor.stored->name);
    }
    std::vector<PlannedFile> files = {{"model.safetensors", safetensors_header(entries)}};
    for (const OutputTensor& tensor : tensors) {
      files[0].append({&tensor, Box::whole(tensor.stored->shape)});
    }
    files[0].link_planes();
    fs::path folder = fresh();
    fs::create_directory(folder);
    CheckedReader reader(source);
    Runner runner({.threads = 2});
    const std::vector<Task> tasks = plan_tasks(files, {0, 1}, BandLimits(8 * band));
    losses_ = write_planned_files(reader, {files, tasks, folder, false}, runner).losses;
    return folder;
  }

  std::shared_ptr<const Source> rewritten(const Source& source, const Layout& layout,
                                          int64_t band = kMiB, const Source* release = nullptr) {
    const BlobPtr file = open_blob(write(source, layout, band, release) / "model.safetensors");
    return std::make_shared<Source>(std::make_shared<Model>(source.model()), layout,
                                    read_safetensors(file).tensors);
  }

  fs::path fresh() { return folder_ / std::to_string(++made_); }

  SaveReport report_;
  std::vector<std::string> encoded_;
  Losses losses_;

 private:
  ScratchFolder folder_;
  int made_ = 0;
};

TEST_F(Codecs, FourPlanesAreEncodedReadAndCopied) {
  const Checkpoint plain = sample("tiny-qwen3-moe", {{"hidden_size", 144}, {"num_experts", 3}});
  const Target target{.layout = "hf", .dtype = "f32", .quant = kInt4};
  const Checkpoint packed = saved(plain, target);
  const SaveReport report = report_;
  const Tensors planes = stored(packed);
  const Tensors before = decoded(plain);
  const Tensors after = decoded(packed);
  Loss loss;
  for (const auto& [name, bytes] : before) {
    if (!name.ends_with("_proj.weight")) {
      EXPECT_TRUE(after.at(name) == bytes) << name;
      continue;
    }
    const Floats exact = as<float>(bytes);
    const Floats rounded = int4_values(planes, name);
    ASSERT_EQ(as<float>(after.at(name)), rounded) << name;
    for (size_t at = 0; at < exact.size(); ++at) {
      const double error = rounded[at] - exact[at];
      if (name != kQuery) continue;
      loss = {loss.values + double{exact[at]} * exact[at], loss.errors + error * error};
    }
  }
  const auto query =
      std::ranges::find(report.quantization, "attention.q", &QuantizationError::parameter);
  ASSERT_NE(query, report.quantization.end());
  EXPECT_NEAR(query->error, std::sqrt(loss.errors / loss.values), 1e-5);
  EXPECT_LT(query->error, 0.1);
  EXPECT_TRUE(streamed(plain, target) == planes);

  EXPECT_TRUE(stored(saved(packed, {.layout = "hf"})) == planes);
  EXPECT_TRUE(report_.quantization.empty());
  EXPECT_TRUE(decoded(saved(packed, {.layout = "megatron", .dtype = "f32"})) == after);
  EXPECT_THAT(report_.notes, testing::Contains(testing::HasSubstr("INT4 weights are decoded")));
}

TEST_F(Codecs, FusedMatricesShareAPeak) {
  const Checkpoint plain = sample("tiny-qwen3-moe", {{"num_experts", 3}});
  const Tensors values = decoded(plain);
  const Tensors planes = stored(saved(plain, {.layout = "hf", .quant = "nvfp4:modelopt"}));
  for (const std::vector<std::string>& group :
       std::vector<std::vector<std::string>>{{"self_attn.q", "self_attn.k", "self_attn.v"},
                                             {"self_attn.o"},
                                             {"mlp.experts.1.gate", "mlp.experts.1.up"},
                                             {"mlp.experts.2.down"}}) {
    float peak = 0;
    for (const std::string& part : group) {
      for (const float value : as<float>(values.at("model.layers.0." + part + "_proj.weight"))) {
        peak = std::max(peak, std::abs(value));
      }
    }
    for (const std::string& part : group) {
      EXPECT_EQ(as<float>(planes.at("model.layers.0." + part + "_proj.weight_scale_2")),
                Floats{peak / (6 * 448)})
          << part;
    }
  }
  EXPECT_TRUE(streamed(plain, {.layout = "hf", .quant = "nvfp4:modelopt"}) == planes);

  Container container = plain.source->container();
  ContainerTensor& query = container.at(std::string(kQuery));
  query = tensor_of(DType::kF32, query.shape, Floats(volume(query.shape), NAN));
  Checkpoint broken = plain;
  broken.source = std::make_shared<Source>(std::make_shared<Model>(plain.model()),
                                           plain.source->layout(), container);
  const auto save = [&] { saved(broken, {.layout = "hf", .quant = "nvfp4:modelopt"}); };
  EXPECT_THAT(save, fails_with("layers.0.attention.q holds NaN"));
}

// The experts' gates and ups in one of several forms.
enum class Form : std::uint8_t { kApart, kStacked, kJoined, kGrouped, kAlternating, kTransposed };

Layout with_experts(const Model& model, Form form, const CodecPtr& codec) {
  const size_t gate = model.index(0, "experts.gate");
  const size_t up = model.index(0, "experts.up");
  Layout layout = hf_layout(model);
  std::erase_if(layout, [&](const StoredTensor& tensor) {
    return tensor.pieces[0].parameter == gate || tensor.pieces[0].parameter == up;
  });
  const auto add = [&](const Rows& rows, const TensorForm& shape) {
    layout.push_back(join_rows(model, fmt::format("experts {}", layout.size()), rows, shape));
    layout.back().codec = codec;
  };
  if (form == Form::kApart || form == Form::kStacked) {
    for (const size_t part : {gate, up}) {
      if (form == Form::kStacked) add(concatenated(model, {part}), {});
      for (int64_t expert = 0; form == Form::kApart && expert < model[part].size[kExpert];
           ++expert) {
        add(concatenated(model, {part}), {expert});
      }
    }
  } else if (form == Form::kAlternating) {
    add(alternating(model, gate, up), {});
  } else {
    add(grouped(model, {gate, up}, form == Form::kGrouped ? 2 : 1),
        {.transposed = form == Form::kTransposed});
  }
  return layout;
}

// Whether blocks of so many rows lie within the pieces. A matrix's last block may be short.
bool keeps_blocks(Form form, int64_t rows, int64_t block) {
  if (form == Form::kTransposed) return false;
  if (form == Form::kAlternating) return block == 1;
  return form <= Form::kStacked || rows / (form == Form::kGrouped ? 2 : 1) % block == 0;
}

TEST_F(Codecs, CellsAreCopiedBetweenAnyFormsThatKeepTheirBlocks) {
  int copies = 0;
  for (unsigned seed = 0; seed < 120 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto pick = [&](int64_t count) { return static_cast<int64_t>(random()) % count; };
    const auto from = static_cast<Form>(pick(6));
    const auto to = pick(5) == 0 ? from : static_cast<Form>(pick(6));
    const bool transposes = from == Form::kTransposed || to == Form::kTransposed;
    const int64_t rows = transposes ? 16 * (1 + pick(2)) : 4 * (1 + pick(8));
    // With the rows of their tallest blocks. A shape or a global scale belongs to a whole matrix.
    const std::array<std::pair<CodecPtr, int64_t>, 6> choices = {
        {{named(kInt4), Block::kAll},
         {named("nvfp4"), Block::kAll},
         {mxfp4_codec(), 1},
         {named("fp8-channel"), 1},
         {named("fp8-block:block=1x24"), 1},
         {named("fp8-block:block=4x7"), 4}}};
    const auto& [codec, block] = choices[seed % choices.size()];
    const Checkpoint plain = sample("tiny-qwen3-moe", {{"hidden_size", 32 * (1 + pick(2))},
                                                       {"moe_intermediate_size", rows},
                                                       {"num_experts", 3},
                                                       {"vocab_size", 2},
                                                       {"head_dim", 2}});
    const Model& model = plain.model();
    const Layout first = with_experts(model, from, codec);
    const auto source = rewritten(*plain.source, first, int64_t{8} << pick(9));
    const Losses losses = losses_;
    ASSERT_TRUE(bytes_in(source->container()) ==
                bytes_in(rewritten(*plain.source, first)->container()));

    // The report is true of what is read back, whichever pieces share blocks.
    const StoredTensor gates =
        join_rows(model, "", concatenated(model, {model.index(0, "experts.gate")}));
    const Floats rounded = values_of(*source, gates);
    Loss loss;
    for (size_t at = 0; const double exact : values_of(*plain.source, gates)) {
      loss = {loss.values + exact * exact, loss.errors + std::pow(rounded[at++] - exact, 2)};
    }
    EXPECT_LT(loss.errors, 0.03 * loss.values);
    EXPECT_NEAR(losses.by_kind.at("experts.gate").loss.errors, loss.errors, 1e-3 * loss.errors);

    const Layout second = with_experts(model, to, codec);
    const auto moved = rewritten(*source, second, int64_t{8} << pick(9));
    if (from == to || (keeps_blocks(from, rows, block) && keeps_blocks(to, rows, block))) {
      EXPECT_THAT(encoded_, testing::IsEmpty());
      for (const StoredTensor& tensor : second) {
        ASSERT_EQ(values_of(*moved, tensor), values_of(*source, tensor)) << tensor.name;
      }
      ++copies;
    } else {
      EXPECT_THAT(encoded_, testing::Not(testing::IsEmpty()));
    }
  }
  EXPECT_GT(copies, 40);
}

// In bf16, with each expert's gate made `factor` times as large in its first row.
std::shared_ptr<const Source> trained(const Source& release, float factor) {
  const Model& model = release.model();
  const Layout layout = with_experts(model, Form::kApart, nullptr);
  Container container;
  for (const StoredTensor& tensor : layout) {
    Floats values = values_of(release, tensor);
    if (tensor.pieces[0].parameter == model.index(0, "experts.gate")) {
      for (float& value : std::span(values).first(tensor.shape.back())) value *= factor;
    }
    std::vector<std::byte> narrow(2 * values.size());
    std::ignore = convert_lines({Encoding::kF32,
                                 {{reinterpret_cast<std::byte*>(values.data())}},
                                 {},
                                 1,
                                 std::ssize(values)},
                                DType::kBF16, {{narrow.data()}});
    container[tensor.name] = tensor_of(DType::kBF16, tensor.shape, narrow);
  }
  return std::make_shared<Source>(std::make_shared<Model>(model), layout, container);
}

TEST_F(Codecs, AReleasesCellsAreKeptInAnyFormAndAnyTasks) {
  const std::array schemes = {kInt4, "nvfp4", "fp8-tensor", "fp8-channel", "fp8-block:block=4x7"};
  for (unsigned seed = 0; seed < 6 * schemes.size() && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const auto form = static_cast<Form>(seed % 6);
    const CodecPtr codec = named(schemes[seed / 6]);
    const int64_t rows = form == Form::kTransposed ? 16 : 10;
    const Checkpoint plain = sample("tiny-qwen3-moe", {{"hidden_size", 32},
                                                       {"moe_intermediate_size", rows},
                                                       {"num_experts", 3},
                                                       {"vocab_size", 2},
                                                       {"head_dim", 2}});
    const Model& model = plain.model();
    const Layout layout = with_experts(model, form, codec);
    const auto release = rewritten(*plain.source, layout);
    const int64_t band = int64_t{8} << seed % 7;
    const auto like = [&](const Source& source, int64_t size) {
      return rewritten(source, layout, size, release.get());
    };
    EXPECT_TRUE(bytes_in(like(*trained(*release, 1), band)->container()) ==
                bytes_in(release->container()));

    for (const float factor : {0.3F, 20.F}) {
      const auto source = trained(*release, factor);
      const Tensors whole = bytes_in(like(*source, kMiB)->container());
      const auto out = like(*source, band);
      ASSERT_TRUE(bytes_in(out->container()) == whole);
      const Outcome& gate = losses_.by_kind.at("experts.gate");
      const Outcome& up = losses_.by_kind.at("experts.up");
      EXPECT_NEAR(gate.survival.left / gate.survival.update, 1, 0.1);
      EXPECT_EQ(up.survival.update, 0);
      const bool grows = factor > 1 && codec->peak_of != Codec::Peak::kNone;
      EXPECT_EQ(gate.rescaled, grows ? 3 : 0);
      EXPECT_EQ(up.rescaled, 0);  // A matrix that holds both counts once, under its first.
      EXPECT_LT(gate.kept, gate.blocks);

      const StoredTensor gates =
          join_rows(model, "", concatenated(model, {model.index(0, "experts.gate")}));
      const Floats written = values_of(*out, gates);
      double errors = 0;
      for (size_t at = 0; const double value : values_of(*source, gates)) {
        errors += std::pow(written[at++] - value, 2);
      }
      EXPECT_NEAR(gate.loss.errors, errors, 1e-3 * errors);
    }
  }
}

TEST_F(Codecs, RepairMovesTheCellsOfExchangedMatrices) {
  const Checkpoint plain = sample("tiny-qwen3-moe", {{"num_experts", 3}});
  const Checkpoint packed = saved(plain, {.layout = "hf", .quant = kInt4});
  Container container = packed.source->container();
  for (auto& [name, tensor] : container) {
    const size_t at = name.find("gate_proj");
    if (at != std::string::npos)
      std::swap(tensor, container.at(std::string(name).replace(at, 4, "up")));
  }
  Checkpoint broken = packed;
  broken.source = std::make_shared<Source>(std::make_shared<Model>(packed.model()),
                                           packed.source->layout(), container);
  const RepairReport report = repair_checkpoint(broken, plain, fresh(), {}, {.fsync = false}, {});
  EXPECT_FALSE(report.repaired.empty());
  EXPECT_TRUE(stored(open_checkpoint(report.saved.path, {})) == stored(packed));
}

}  // namespace
}  // namespace reloom
