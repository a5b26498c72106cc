#include "save/adapter_file.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <string_view>
#include <utility>

#include "adapters/saved_values.h"
#include "kernels/kernels.h"
#include "plan/output_tensor.h"
#include "source/gatherer.h"

namespace reloom {
namespace {

constexpr int64_t kBandValues = kMiB;
// A band as it is read, put in order and cast.
constexpr int64_t kBytesForBand = 3 * kBandValues * 4 + Gatherer::kScratch;
constexpr std::string_view kPeftRoot = "base_model.model.";

struct FileBand {
  size_t tensor;
  Range lines;
  int64_t offset;
};

}  // namespace

struct AdapterFile::Scratch {
  Worker worker;
  std::vector<float> values{};
  std::vector<std::byte> bytes{};
};

int64_t AdapterFile::Lines::length() const {
  int64_t values = 1;
  for (const int64_t extent : entry.shape) values = checked_mul(values, extent);
  return values / count;
}

int64_t AdapterFile::Lines::bytes(int64_t lines) const {
  return lines * length() * size_of(entry.dtype);
}

AdapterFile::AdapterFile(const LoneAdapter& adapter, const AdapterPlan& plan,
                         std::optional<DType> dtype)
    : dtype_(dtype), saved_values_(saved_values(adapter)) {
  of_zeros_ = adapter.fitted.changes.updates.front().columns.dtype;
  const std::vector<std::string> layers = layer_names(plan.modules);
  for (size_t index = 0; index < layers.size(); ++index) {
    add_module(layers[index], plan.modules[index]);
  }
  for (const auto& [module, rows] : plan.tokens) {
    const Factor& values = rows->values;
    token_stacks_.push_back(std::make_unique<FactorStack>(
        FactorStack{1, values.length, values.rank, 1, {{&values, 0, {}, {0, values.length}}}}));
    add_stack(module + ".token_adapter.trainable_tokens_delta", *token_stacks_.back(), false);
  }
  for (const auto& [slot, name, own] : plan.saved) {
    const StoredTensor& place = slot->place;
    const Dims shape = place.declared.value_or(place.shape);
    add({.entry = {name, own, {shape.begin(), shape.end()}},
         .count =
             place.shape.size() == 1 ? place.shape[0] : volume(place.shape) / place.shape.back(),
         .saved = &place});
  }
  // Wider elements first, so that every tensor is aligned for a reader that maps the file.
  std::ranges::stable_sort(tensors_, std::greater(),
                           [](const Lines& tensor) { return size_of(tensor.entry.dtype); });
  std::vector<SafetensorsEntry> entries;
  entries.reserve(tensors_.size());
  for (const Lines& tensor : tensors_) {
    entries.push_back(tensor.entry);
    size_ += tensor.bytes(tensor.count);
  }
  header_ = safetensors_header(entries);
  size_ += std::ssize(header_);
}

void AdapterFile::add(Lines lines) {
  DType& dtype = lines.entry.dtype;
  const bool stays_f32 = dtype == DType::kF32 && lines.saved != nullptr &&
                         saved_values_->model()[lines.saved->pieces.front().parameter].keep_f32;
  if (dtype_ && is_weight_dtype(dtype) && !stays_f32) {
    const bool is_zeros = lines.stack != nullptr && lines.stack->parts.empty();
    if (*dtype_ != dtype && *dtype_ != DType::kF32 && !is_zeros) ++rounded_;
    dtype = *dtype_;
  }
  lines.entry.name.insert(0, kPeftRoot);
  tensors_.push_back(std::move(lines));
}

void AdapterFile::add_stack(const std::string& name, const FactorStack& stack, bool is_lora_a,
                            std::vector<int64_t> shape) {
  const int64_t joined = checked_mul(stack.experts, stack.rank);
  if (shape.empty()) {
    shape = is_lora_a ? std::vector{joined, stack.length} : std::vector{stack.length, joined};
  }
  add({{name, stack.exact_dtype().value_or(of_zeros_), std::move(shape)},
       is_lora_a ? joined : stack.length,
       &stack,
       is_lora_a});
}

void AdapterFile::add_module(const std::string& layer, const LoraModule& module) {
  const Slot& slot = *module.slot;
  const FactorStack& a = slot.a_along_rows ? module.rows : module.columns;
  const FactorStack& b = slot.a_along_rows ? module.columns : module.rows;
  std::vector<int64_t> a_shape;
  std::vector<int64_t> b_shape;
  std::vector<int64_t> lengths_shape = {b.length};
  // lora_A has the kernel's shape, and lora_B is a convolution of width 1.
  if (module.kernel) {
    a_shape.assign(module.kernel->begin(), module.kernel->end());
    a_shape[0] = a.rank;
    b_shape = {b.length, b.rank};
    lengths_shape = {1, b.length};
    b_shape.resize(a_shape.size(), 1);
    lengths_shape.resize(a_shape.size(), 1);
  }
  const bool is_table = slot.kind == Slot::Kind::kEmbedding;
  add_stack(layer + (is_table ? ".lora_embedding_A" : ".lora_A.weight"), a, true, a_shape);
  add_stack(layer + (is_table ? ".lora_embedding_B" : ".lora_B.weight"), b, false, b_shape);
  if (module.lengths) {
    add_stack(layer + ".lora_magnitude_vector", *module.lengths, false, lengths_shape);
  }
  if (module.lora_bias) add_stack(layer + ".lora_B.bias", *module.lora_bias, false, {b.length});
}

void AdapterFile::read_stack(const Lines& tensor, Range lines, Scratch& scratch,
                             FactorCache& cache) {
  const FactorStack& stack = *tensor.stack;
  const int64_t length = tensor.length();
  std::vector<float>& values = scratch.values;
  values.assign(static_cast<size_t>(lines.size * length), 0);
  if (!tensor.is_lora_a) {
    stack.read({0, stack.experts}, lines, {0, stack.rank},
               {values.data(), 1, length, stack.experts}, cache);
  }
  // Whole experts together, and the ends of others apart.
  for (int64_t line = lines.begin; tensor.is_lora_a && line < lines.end();) {
    const int64_t first = line % stack.rank;
    const int64_t whole = first == 0 ? (lines.end() - line) / stack.rank : 0;
    const Range experts{line / stack.rank, std::max<int64_t>(whole, 1)};
    const Range ranks{first, std::min(stack.rank - first, lines.end() - line)};
    stack.read(experts, {0, length}, ranks,
               {values.data() + (line - lines.begin) * length, stack.rank * length, 1, length},
               cache);
    line += experts.size * ranks.size;
  }
  const SourceLines in{
      Encoding::kF32, {{std::as_bytes(std::span(values)).data()}}, {}, 1, std::ssize(values)};
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (!convert_lines(in, tensor.entry.dtype, {{scratch.bytes.data()}}) ||
      (stack.folds_scales() && !std::ranges::all_of(values, is_finite))) {
    fail("tensor {} has values that are too large for {}", tensor.entry.name,
         name_of(tensor.entry.dtype));
  }
}

void AdapterFile::read_saved(const Lines& tensor, Range lines, Scratch& scratch) const {
  const Dims& shape = tensor.saved->shape;
  const OutputTensor output =
      plain_output_tensor(*saved_values_, *tensor.saved, tensor.entry.dtype);
  const size_t axis = shape.size() == 3 ? 1 : 0;
  std::vector<Request>& requests = scratch.worker.requests;
  requests.clear();
  for (int64_t line = lines.begin; line < lines.end();) {
    Box box = Box::whole(shape);
    box.origin[0] = line / shape[axis];
    box.shape[0] = 1;
    box.origin[axis] = line % shape[axis];
    box.shape[axis] = std::min(shape[axis] - box.origin[axis], lines.end() - line);
    output.request(box, scratch.bytes.data() + tensor.bytes(line - lines.begin), requests);
    line += box.shape[axis];
  }
  scratch.worker.gatherer.gather(requests);
}

void AdapterFile::write(const fs::path& path, bool flush, Runner& runner) const {
  std::vector<FileBand> bands;
  int64_t offset = std::ssize(header_);
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const Lines& tensor = tensors_[index];
    const int64_t most = std::max<int64_t>(kBandValues / tensor.length(), 1);
    for (int64_t line = 0; line < tensor.count; line += most) {
      bands.push_back({index, {line, std::min(most, tensor.count - line)}, offset});
      offset += tensor.bytes(bands.back().lines.size);
    }
  }
  File file = File::create(path);
  file.reserve(size_);
  file.write(0, std::as_bytes(std::span(header_)));

  CheckedReader reader(*saved_values_);
  FactorCache cache;
  const int workers = runner.workers_for(kBytesForBand);
  std::vector<Scratch> scratches;
  scratches.reserve(static_cast<size_t>(workers));
  for (Worker& worker : make_workers(workers, reader)) scratches.push_back({std::move(worker)});
  runner.expect(size_ - std::ssize(header_));
  runner.for_each(bands.size(), workers, [&](size_t index, size_t worker) {
    const FileBand& band = bands[index];
    const Lines& tensor = tensors_[band.tensor];
    Scratch& scratch = scratches[worker];
    scratch.bytes.resize(static_cast<size_t>(tensor.bytes(band.lines.size)));
    if (tensor.stack != nullptr) {
      read_stack(tensor, band.lines, scratch, cache);
    } else {
      read_saved(tensor, band.lines, scratch);
    }
    file.write(band.offset, scratch.bytes);
    runner.advance(std::ssize(scratch.bytes));
  });
  reader.settle(&runner);
  if (flush) file.flush();
  file.close();
}

}  // namespace reloom
