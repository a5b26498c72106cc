#include "open/deepspeed_states.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <span>
#include <string_view>
#include <utility>

#include "base/checked.h"
#include "base/error.h"
#include "base/file.h"
#include "containers/torch_file.h"
#include "containers/torch_values.h"
#include "open/deepspeed_files.h"
#include "open/deepspeed_frozen.h"

namespace reloom::deepspeed {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr size_t kMostGroups = 1 << 14;
constexpr size_t kLongestMark = 100;

bool is_none(const Value& value) { return value.kind == Kind::kNone; }

// None if any step of the way is not there.
Value entry_at(Value value, std::initializer_list<std::string_view> path) {
  for (const std::string_view key : path) value = is_dict(value) ? find_entry(value, key) : Value{};
  return value;
}

std::span<const Value> groups_in(const Value& list) {
  if (list.items().size() > kMostGroups) {
    fail("there are more groups of parameters than the limit of {}", kMostGroups);
  }
  return list.items();
}

bool exceeds_one(const Value& value) { return value.kind == Kind::kInt && value.integer > 1; }

// torch's optimizers count their steps in a tensor.
std::optional<double> number_in(const TorchFile& file, const Value& value) {
  if (value.kind == Kind::kInt) return static_cast<double>(value.integer);
  if (value.kind == Kind::kFloat) return value.real;
  if (!is_torch_tensor(value)) return std::nullopt;
  const ContainerTensor tensor = file.tensor(value);
  if (tensor.dtype != DType::kF32 || volume(tensor.shape) != 1) return std::nullopt;
  float number = 0;
  const Chunk& chunk = tensor.chunks.front();
  chunk.blob->read(chunk.offset, std::as_writable_bytes(std::span(&number, 1)));
  return number;
}

std::optional<int64_t> count_in(const TorchFile& file, const Value& value) {
  constexpr double kLargestCount = 1e15;
  const std::optional<double> number = number_in(file, value);
  if (!number || !(std::abs(*number) < kLargestCount)) return std::nullopt;
  return static_cast<int64_t>(*number);
}

void add_mark(const TorchFile& file, const Value& value, const std::string& what, Marks& marks) {
  if (value.kind == Kind::kText) {
    marks[what] = value.as_text().substr(0, kLongestMark);
  } else if (const std::optional<double> number = number_in(file, value)) {
    marks[what] = fmt::format("{}", *number);
  }
}

// The rest of the config may hold a rank's own paths.
Marks marks_of_run(const TorchFile& file) {
  Marks marks;
  add_mark(file, entry_at(file.root(), {"ds_version"}), "DeepSpeed's version", marks);
  for (const char* key : {"train_batch_size", "gradient_accumulation_steps"}) {
    add_mark(file, entry_at(file.root(), {"ds_config", key}), key, marks);
  }
  return marks;
}

TorchFile open_states(const BlobPtr& blob) {
  TorchFile file(blob);
  check_not_renamed(fs::path(blob->name()).filename().string(), file.saved_name());
  return file;
}

// `count` is that of all groups so far.
std::vector<NamedShape> named_shapes(const Value& dict, size_t& count) {
  const std::vector<DictEntry> entries = dict_entries(dict);
  check_tensor_count(count += entries.size());
  std::vector<NamedShape> shapes;
  shapes.reserve(entries.size());
  for (const auto& [key, value] : entries) shapes.push_back({tensor_name(key), value.as_dims()});
  return shapes;
}

Groups trained_groups(const Value& shapes) {
  size_t count = 0;
  Groups groups;
  for (const Value& group : groups_in(shapes)) groups.push_back(named_shapes(group, count));
  return groups;
}

void refuse_cut_models(const Value& root, bool may_be_sequence_parallel) {
  const Value degrees = find_entry(root, "checkpoint_parallel_dimensions");
  const bool cut = is_none(degrees)
                       ? exceeds_one(find_entry(root, "mp_world_size")) && !may_be_sequence_parallel
                       : exceeds_one(find_entry(degrees, "tp_degree")) ||
                             exceeds_one(find_entry(degrees, "pp_degree"));
  if (cut || exceeds_one(entry_at(root, {"ds_config", "tensor_parallel", "autotp_size"}))) {
    throw_error(kTensorParallelRefusal);
  }
  if (const Value experts = find_entry(root, "num_experts");
      experts.kind == Kind::kList && !experts.items().empty()) {
    throw_error(kExpertParallelRefusal);
  }
}

RankStates rank_states(const TorchFile& file) {
  RankStates states{marks_of_run(file), {}};
  for (const char* key : {"global_steps", "dp_world_size"}) {
    add_mark(file, find_entry(file.root(), key), key, states.marks);
  }
  const Value frozen = find_entry(file.root(), "frozen_param_fragments");
  if (!is_none(frozen)) states.frozen = file.state_dict(frozen);
  return states;
}

ContainerTensor flat_tensor(const TorchFile& file, const Value& value) {
  ContainerTensor tensor = file.tensor(value);
  if (tensor.shape.size() != 1 || !tensor.chunks.front().strides.empty()) {
    fail("a flat group of weights is not flat, but has the shape {}", to_string(tensor.shape));
  }
  return tensor;
}

// FP16_Optimizer and FP16_UnfusedOptimizer, which bf16 uses too.
void read_unnamed_masters(const TorchFile& file, const Value& optimizer, ModelStates& states) {
  if (const Value flat = entry_at(optimizer, {"fp32_groups_flat"}); !is_none(flat)) {
    states.masters_are_flat = true;
    for (const Value& group : groups_in(flat)) states.masters.push_back(flat_tensor(file, group));
  } else if (const Value groups = entry_at(optimizer, {"fp32_groups"}); !is_none(groups)) {
    for (const Value& group : groups_in(groups)) {
      check_tensor_count(states.masters.size() + group.items().size());
      for (const Value& master : group.items()) states.masters.push_back(file.tensor(master));
    }
  }
}

void read_names(const Value& root, ModelStates& states) {
  if (const Value buffers = find_entry(root, "buffer_names"); !is_none(buffers)) {
    check_tensor_count(buffers.items().size());
    for (const Value& name : buffers.items()) states.buffers.push_back(tensor_name(name));
  }
  if (const Value shapes = find_entry(root, "param_shapes"); !is_none(shapes)) {
    states.trained = trained_groups(shapes);
  }
  if (const Value shapes = find_entry(root, "frozen_param_shapes"); !is_none(shapes)) {
    size_t count = 0;
    states.frozen_shapes = named_shapes(shapes, count);
  }
  if (const Value shared = find_entry(root, "shared_params"); !is_none(shared)) {
    const std::vector<DictEntry> entries = dict_entries(shared);
    check_tensor_count(entries.size());
    for (const auto& [alias, source] : entries) {
      states.shared.emplace_back(tensor_name(alias), tensor_name(source));
    }
  }
}

// Older versions have no such key at all.
bool says_none(const Value& dict, std::string_view key) {
  return std::ranges::any_of(dict_entries(dict), [&](const DictEntry& entry) {
    return entry.key.kind == Kind::kText && entry.key.as_text() == key && is_none(entry.value);
  });
}

// ZeRO-1 and 2 state it for each group, and groups of experts have fewer.
int64_t partition_count(const Value& count) {
  const bool listed = count.kind == Kind::kList;
  const std::span<const Value> counts = listed ? groups_in(count) : std::span(&count, 1);
  const int64_t ranks = counts.empty() ? 0 : counts.front().as_int();
  if (std::ranges::any_of(counts, [&](const Value& other) { return other.as_int() != ranks; })) {
    throw_error(kExpertParallelRefusal);
  }
  if (ranks < 1 || ranks > kMostRanks) {
    fail("it was saved by {} ranks, outside the limits of 1 and {}", ranks, kMostRanks);
  }
  return ranks;
}

std::vector<std::vector<int64_t>> alignment_paddings(const Value& lists) {
  std::vector<std::vector<int64_t>> paddings;
  size_t count = 0;
  for (const Value& list : groups_in(lists)) {
    check_tensor_count(count += list.items().size());
    std::vector<int64_t>& group = paddings.emplace_back();
    group.reserve(list.items().size());
    for (const Value& padding : list.items()) {
      if (padding.as_int() < 0) fail("a tensor's padding is negative: {}", padding.integer);
      group.push_back(padding.integer);
    }
  }
  return paddings;
}

// An enum, which Python pickles by its value or by its name. BF16_Optimizer states none.
bool is_stage_two(Value stage) {
  if (stage.kind == Kind::kInstance && stage.instance->arguments.size > 0) {
    stage = stage.instance->arguments.items().back();
  }
  return exceeds_one(stage) || (stage.kind == Kind::kText && stage.as_text() == "gradients");
}

Value first_of(const Value& values) {
  if (values.kind == Kind::kList) return values.items().empty() ? Value{} : values.items().front();
  const std::vector<DictEntry> entries =
      is_dict(values) ? dict_entries(values) : std::vector<DictEntry>();
  return entries.empty() ? Value{} : entries.front().value;
}

// The file states no step of its own, but the optimizer inside it does, in one of three places.
void read_progress(const TorchFile& file, const Value& zero, OptimizerStates& states) {
  const Value inner =
      find_entry(zero, states.cuts_each_tensor ? "optimizer_state_dict" : "base_optimizer_state");
  const bool elastic = inner.kind == Kind::kList;
  const Value state = first_of(elastic ? inner : entry_at(inner, {"state"}));
  const Value group = first_of(entry_at(inner, {"param_groups"}));
  for (const Value& step : {entry_at(state, {"step"}), entry_at(group, {"step"}),
                            find_entry(zero, "base_optimizer_state_step")}) {
    if (!states.updates) states.updates = count_in(file, step);
  }
  if (states.updates) states.marks["the optimizer's step"] = std::to_string(*states.updates);
  for (const char* key : {"lr", "initial_lr", "weight_decay", "eps"}) {
    add_mark(file, entry_at(group, {key}), fmt::format("the optimizer's {}", key), states.marks);
  }
}

}  // namespace

ModelStates read_model_states(const BlobPtr& blob, bool may_be_sequence_parallel) {
  return in_context(blob->name(), [&] {
    const TorchFile file = open_states(blob);
    const Value& root = file.root();
    refuse_cut_models(root, may_be_sequence_parallel);
    const Value module = find_entry(root, "module");
    if (is_none(module)) fail("it has no 'module', the model's state dict");
    ModelStates states;
    states.own = rank_states(file);
    states.module = file.state_dict(module);
    read_names(root, states);
    states.lists_frozen = exceeds_one(entry_at(root, {"ds_config", "zero_optimization", "stage"}));
    states.omits_frozen_list = says_none(root, "frozen_param_shapes");
    states.has_emptied_module = has_emptied_module(module, states.module);
    if (const auto steps = count_in(file, find_entry(root, "global_steps"))) {
      states.updates = *steps - count_in(file, find_entry(root, "skipped_steps")).value_or(0);
    }
    const Value optimizer = find_entry(root, "optimizer");
    states.has_optimizer = !is_none(optimizer);
    read_unnamed_masters(file, optimizer, states);
    return states;
  });
}

RankStates read_rank_states(const BlobPtr& blob) {
  return in_context(blob->name(), [&] { return rank_states(open_states(blob)); });
}

OptimizerStates read_optimizer_states(const BlobPtr& blob) {
  return in_context(blob->name(), [&] {
    const TorchFile file = open_states(blob);
    const Value zero = find_entry(file.root(), "optimizer_state_dict");
    const Value by_tensor = entry_at(zero, {"fp32_flat_groups"});
    const Value by_group = entry_at(zero, {"single_partition_of_fp32_groups"});
    if (is_none(by_tensor) == is_none(by_group)) fail("it holds no partition of ZeRO's weights");
    if (!is_none(find_entry(zero, "ds_zero_partition_groups"))) throw_error(kExpertParallelRefusal);
    OptimizerStates states;
    states.cuts_each_tensor = !is_none(by_tensor);
    states.lists_frozen = states.cuts_each_tensor || is_stage_two(find_entry(zero, "zero_stage"));
    states.ranks = partition_count(find_entry(zero, "partition_count"));
    for (const Value& group : groups_in(states.cuts_each_tensor ? by_tensor : by_group)) {
      states.partitions.push_back(flat_tensor(file, group));
    }
    if (const Value lists = find_entry(zero, "param_alignment_paddings"); !is_none(lists)) {
      states.paddings = alignment_paddings(lists);
    }
    states.marks = marks_of_run(file);
    states.marks["the number of ranks"] = std::to_string(states.ranks);
    states.marks["the number of groups"] = std::to_string(states.partitions.size());
    states.marks["ZeRO's stage"] = states.cuts_each_tensor ? "3" : "below 3";
    read_progress(file, zero, states);
    return states;
  });
}

}  // namespace reloom::deepspeed
