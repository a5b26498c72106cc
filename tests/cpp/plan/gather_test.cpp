// Any layout, cut into any chunks, must read back as any other. The oracle walks the pieces one
// element at a time, and shares no code with moves, slabs or kernels.

#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "containers/torch_archive.h"
#include "layouts/hf.h"
#include "layouts/megatron/layout.h"
#include "layouts/openai.h"
#include "models/config.h"
#include "models/modules/decoder.h"
#include "models/presets.h"
#include "plan/executor.h"
#include "source/replicas.h"
#include "support/testing.h"

namespace reloom {
namespace {

std::uint64_t hash(size_t parameter, int64_t expert, int64_t row, int64_t column) {
  std::uint64_t z = parameter;
  for (const int64_t part : {expert, row, column, int64_t{0}}) {
    z = (z ^ (z >> 29) ^ static_cast<std::uint64_t>(part)) * 0x9e3779b97f4a7c15;
  }
  return z >> 32;
}

// Every value is one that MXFP4, bf16, f16 and f32 all hold.
struct Value {
  unsigned code = 0;
  unsigned scale = 127;

  [[nodiscard]] float number() const {
    constexpr std::array<float, 8> kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return std::ldexp(kMagnitudes[code % 8], static_cast<int>(scale) - 127) *
           (code < 8 ? 1.F : -1.F);
  }
};

std::vector<Value> values_of(const StoredTensor& tensor) {
  std::vector<Value> values(static_cast<size_t>(volume(tensor.shape)));
  const Dims strides = row_major_strides(tensor.shape);
  for (const Piece& piece : tensor.pieces) {
    if (piece.parameter == Piece::kPadding) continue;
    const auto& [experts, rows, columns] = piece.region;
    const int64_t first = piece.offset(strides);
    const std::array steps = {piece.stride(kExpert, strides), piece.stride(kRow, strides),
                              piece.stride(kColumn, strides)};
    for (int64_t i = 0; i < experts.size * rows.size * columns.size; ++i) {
      const int64_t e = i / columns.size / rows.size;
      const int64_t r = i / columns.size % rows.size;
      const int64_t c = i % columns.size;
      const auto draw = [&](int64_t column) {
        return static_cast<unsigned>(hash(piece.parameter, piece.region[kExpert].begin + e,
                                          piece.region[kRow].begin + r, column));
      };
      values[static_cast<size_t>(first + e * steps[0] + r * steps[1] + c * steps[2])] = {
          draw(columns.begin + c) % 16, 120 + draw(-1 - (columns.begin + c) / 32) % 15};
    }
  }
  return values;
}

std::string encode(const std::vector<Value>& values, size_t plane, DType dtype) {
  std::string bytes;
  const size_t step = plane == kValues ? 1 : (plane == kFusedCodes ? 2 : kMxfp4Block);
  for (size_t i = 0; i < values.size(); i += step) {
    auto bits = std::bit_cast<std::uint32_t>(values[i].number());
    if (dtype == DType::kBF16) bits >>= 16;
    if (plane == kFusedCodes) bits = values[i].code | values[i + 1].code << 4;
    if (plane == kFusedScales) bits = values[i].scale;
    for (int64_t k = 0; k < size_of(dtype); ++k) bytes += static_cast<char>(bits >> (8 * k));
  }
  return bytes;
}

class Trial {
 public:
  explicit Trial(unsigned seed, std::string_view sizes = "{}") : random_(seed) {
    Json config = find_preset(seed % 3 == 2 ? "tiny-qwen3-moe" : "tiny-gpt-oss").value_or(Json());
    config.update({{"num_hidden_layers", 1 + pick(2)},
                   {"hidden_size", 32 * (1 + pick(3))},
                   {"intermediate_size", 32 * (1 + pick(3))},
                   {"moe_intermediate_size", 1 + pick(40)},
                   {"vocab_size", 1 + pick(50)},
                   {"head_dim", 2 + 2 * pick(3)},
                   {"tie_word_embeddings", seed % 3 == 2 && pick(2) == 0}});
    config.update(parse_json(sizes));
    model_ = std::make_shared<Model>(read_config(config));
  }

  int64_t pick(int64_t count) { return static_cast<int64_t>(random_()) % count; }

  Layout any_layout(bool may_pack) {
    const bool packs = may_pack && model_->family("").find(ExpertForm::kPacked) != nullptr;
    const int64_t choice = pick(packs ? 5 : 3);
    if (choice == 4) return openai_layout(*model_);
    if (choice == 0) {
      return megatron_layout(*model_, {.layer_keys = static_cast<LayerKeys>(pick(3)),
                                       .embedding_rows = model_->settings()[kVocab] + pick(3),
                                       .tied_head_stored = model_->is_tied()});
    }
    if (choice == 2) return hf_layout(*model_, {ExpertForm::kInMemory});
    return hf_layout(*model_, {choice == 3 ? ExpertForm::kPacked : ExpertForm::kSaved});
  }

  Container store(const Layout& layout) {
    Container container;
    const int64_t cuts = pick(4);
    for (const StoredTensor& stored : layout) {
      const std::vector<Value> values = values_of(stored);
      if (stored.codec) {
        container[stored.keys()[0]] = whole(stored, values, kFusedCodes);
        container[stored.keys()[1]] = whole(stored, values, kFusedScales);
        continue;
      }
      ContainerTensor& tensor = container[stored.name];
      tensor = {pick(4) == 0 ? DType::kF32 : DType::kBF16, stored.shape, {}};
      add_chunks(values, Box::whole(stored.shape), cuts, tensor);
    }
    return container;
  }

  // Reads `target` into memory, and into a file of records, under a small or a large memory limit.
  void check(const Source& source, const Layout& target) {
    Runner runner({.threads = 2, .max_memory = pick(2) == 0 ? 1'000'000 : 0});
    CheckedReader reader(source);
    check_replicas(reader, runner);
    const auto tensors = output_tensors(source, target, pick(2) == 0 ? DType::kF32 : DType::kBF16);
    std::vector<PlannedFile> files = {{"out", "header"}};
    std::string expected_file = "header";
    for (const OutputTensor& tensor : tensors) {
      const std::string expected = encode(values_of(*tensor.stored), tensor.plane, tensor.dtype);
      std::string found(expected.size(), '?');
      read_tensor(reader, tensor, std::as_writable_bytes(std::span(found)).data(), runner);
      ASSERT_TRUE(found == expected) << tensor.name();
      const auto frame = std::make_shared<Frame>(torch_tensor_frame(tensor.dtype, tensor.shape()));
      files[0].append({&tensor, Box::whole(tensor.stored->shape), frame});
      expected_file += framed(*frame, expected);
    }
    const ScratchFolder folder;
    const auto tasks =
        plan_tasks(files, {0, std::ssize(files)}, BandLimits(int64_t{8192} << pick(12)));
    CheckedReader fresh(source);
    write_planned_files(fresh, {files, tasks, folder.path(), false}, runner);
    ASSERT_TRUE(read_file(folder / "out", kGiB) == expected_file);
  }

  void run() {
    const Layout layout = any_layout(true);
    const Source source(model_, layout, store(layout));
    const auto has_codec = [](const StoredTensor& tensor) { return tensor.codec != nullptr; };
    check(source, any_layout(std::ranges::any_of(layout, has_codec)));
  }

  [[nodiscard]] const std::shared_ptr<const Model>& model() const { return model_; }

 private:
  static ContainerTensor whole(const StoredTensor& stored, const std::vector<Value>& values,
                               size_t plane) {
    const Dims shape = stored.codec->plane_shape(plane, stored.shape);
    const BlobPtr blob = string_blob(stored.name, encode(values, plane, DType::kU8));
    return {DType::kU8, shape, {{Box::whole(shape), blob, 0, blob->size()}}};
  }

  void add_chunks(const std::vector<Value>& values, const Box& box, int64_t cuts,
                  ContainerTensor& tensor) {
    const auto axis = static_cast<size_t>(pick(std::ssize(box.shape)));
    if (cuts > 0 && box.shape[axis] > 1) {
      Box first = box;
      Box second = box;
      first.shape[axis] = 1 + pick(box.shape[axis] - 1);
      second.origin[axis] += first.shape[axis];
      second.shape[axis] -= first.shape[axis];
      add_chunks(values, second, cuts - 1, tensor);
      add_chunks(values, first, cuts - 1, tensor);
      return;
    }
    // Half are records with a CRC. The others are bare, and column-major or with gaps.
    const bool record = pick(2) == 0;
    Dims strides = row_major_strides(box.shape);
    if (!record) {
      const bool reversed = pick(2) == 0;
      int64_t stride = 1 + pick(5) / 4;
      for (size_t k = 0; k < strides.size(); ++k) {
        const size_t a = reversed ? k : strides.size() - 1 - k;
        strides[a] = stride;
        stride *= box.shape[a] + pick(2);
      }
    }
    const Dims outer = row_major_strides(tensor.shape);
    const Dims inner = row_major_strides(box.shape);
    std::vector<Value> held;
    for (int64_t i = 0; i < volume(box.shape); ++i) {
      int64_t from = 0;
      int64_t to = 0;
      for (size_t a = 0; a < strides.size(); ++a) {
        from += (box.origin[a] + i / inner[a] % box.shape[a]) * outer[a];
        to += i / inner[a] % box.shape[a] * strides[a];
      }
      held.resize(std::max(held.size(), static_cast<size_t>(to + 1)), {7, 127});
      held[static_cast<size_t>(to)] = values[static_cast<size_t>(from)];
    }
    std::string bytes = encode(held, kValues, tensor.dtype);
    if (record) {
      bytes = framed(torch_tensor_frame(tensor.dtype, box.shape), bytes);
    }
    tensor.chunks.push_back({box, string_blob("chunk", "x" + bytes), 1, std::ssize(bytes),
                             record ? Chunk::Framing::kTorchZip : Chunk::Framing::kNone,
                             record ? Dims() : strides});
  }

  std::mt19937 random_;
  std::shared_ptr<const Model> model_;
};

TEST(Gather, AnyLayoutReadsAsAnyOther) {
  for (unsigned seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Trial(seed).run();
  }
}

TEST(Gather, MatricesLargerThanASlab) {
  for (unsigned seed = 0; seed < 12 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Json sizes = {{"num_hidden_layers", 1},   {"num_local_experts", 1},   {"num_experts", 1},
                  {"num_experts_per_tok", 1}, {"num_attention_heads", 2}, {"vocab_size", 2}};
    sizes["hidden_size"] = seed % 2 == 0 ? 6496 : 160;
    sizes["intermediate_size"] = sizes["moe_intermediate_size"] = seed % 2 == 0 ? 32 : 3296;
    Trial(seed, sizes.dump()).run();
  }
}

class Faults : public testing::Test {
 protected:
  static constexpr std::string_view kNorm = "model.norm.weight";

  void read_all() {
    const Source source(trial_.model(), layout_, container_);
    trial_.check(source, layout_);
  }

  // The final norm as one record, with one bit flipped at this distance into its payload.
  void store_norm(int64_t flipped_at) {
    const auto stored = std::ranges::find(layout_, kNorm, &StoredTensor::name);
    const Frame frame = torch_tensor_frame(DType::kBF16, stored->shape);
    const std::string payload = encode(values_of(*stored), kValues, DType::kBF16);
    std::string bytes = framed(frame, payload);
    bytes[frame.head.size() + static_cast<size_t>(flipped_at)] ^= 1;
    container_[std::string(kNorm)] = {DType::kBF16,
                                      stored->shape,
                                      {{Box::whole(stored->shape), string_blob("file", bytes), 0,
                                        std::ssize(bytes), Chunk::Framing::kTorchZip}}};
  }

  Trial trial_{0};
  Layout layout_ = hf_layout(*trial_.model());
  Container container_ = trial_.store(layout_);
  std::vector<Chunk>& norm_chunks_ = container_[std::string(kNorm)].chunks;
};

TEST_F(Faults, AFlippedBit) {
  store_norm(5);
  EXPECT_THAT([&] { read_all(); }, fails_with("file is damaged: the record of tensor model.norm"));
}

TEST_F(Faults, AFlippedBitInThePartThatWasNotRead) {
  store_norm(40);
  const Source source(trial_.model(), layout_, container_);
  const SourceChunk& chunk = *source.fragments(source.model().index("final_norm"), 0)[0].values;
  CheckedReader reader(source);
  std::array<std::byte, 8> part{};
  reader.read(chunk, chunk.payload().offset + 8, part);
  EXPECT_THAT([&] { reader.settle(); }, fails_with("CRC"));
}

TEST_F(Faults, AHole) {
  norm_chunks_.pop_back();
  EXPECT_THAT([&] { read_all(); }, fails_with("model.norm.weight leave a hole"));
}

TEST_F(Faults, ARepeatedChunkMustAgree) {
  norm_chunks_.push_back(norm_chunks_.front());
  read_all();
  Chunk& copy = norm_chunks_.back();
  copy = {copy.box, string_blob("other", std::string(4096, 'x')), 0, 4096};
  EXPECT_THAT([&] { read_all(); }, fails_with("their values differ"));
}

}  // namespace
}  // namespace reloom
