#include "base/json.h"
#include "checkpoint/folder.h"
#include "containers/dcp.h"
#include "containers/torch_archive.h"
#include "layouts/megatron/records.h"
#include "save/planning.h"
#include "tensor/fold.h"

namespace reloom {
namespace {

// Lays the records out in files, and returns their index.
DcpIndex plan_records(const Model& model, const Arrangement& arrangement, const std::string& prefix,
                      int64_t max_file_size, std::vector<PlannedFile>& files) {
  DcpIndex index;
  for (const OutputTensor& tensor : arrangement.tensors()) {
    index.tensors.push_back({tensor.name(), tensor.dtype, tensor.shape(), {}});
  }
  const auto start_file = [&](std::string header) {
    index.files.push_back(fmt::format("__{}_0.distcp", files.size()));
    files.push_back({prefix + index.files.back(), std::move(header)});
  };

  // Every extra state is [None], so they all share one record, at the start of the first file.
  std::string none = torch_object_archive(Json::array({nullptr}));
  const DcpIndex::Place none_place{0, 0, std::ssize(none)};
  for (std::string& key : megatron_extra_state_keys(model, arrangement.launch().layer_keys)) {
    index.objects.push_back({std::move(key), none_place});
  }
  none.resize(static_cast<size_t>(round_up(none_place.length, 64)));
  start_file(none);

  std::map<std::pair<DType, Dims>, std::shared_ptr<const Frame>> frames;
  for (const Record& record : megatron_records(model, arrangement.layout())) {
    const OutputTensor& tensor = arrangement.tensors()[record.tensor];
    const StoredTensor& stored = *tensor.stored;
    const Box box =
        stored.declared ? unfold_box(record.box, stored.shape, *stored.declared) : record.box;
    auto& frame = frames[{tensor.dtype, box.shape}];
    if (!frame) frame = std::make_shared<Frame>(torch_tensor_frame(tensor.dtype, box.shape));
    const Segment segment{&tensor, record.box, frame};
    if (!files.back().segments.empty() && segment.size() > max_file_size - files.back().size()) {
      start_file("");
    }
    index.tensors[record.tensor].records.push_back(
        {box, {files.size() - 1, files.back().size(), segment.size()}});
    files.back().append(segment);
  }
  return index;
}

}  // namespace

FolderPlan plan_megatron_folder(const Checkpoint& checkpoint, const Arrangement& arrangement,
                                int64_t max_shard_size) {
  const MegatronLaunch& launch = arrangement.launch();
  const bool bridge = launch.flavor == MegatronFlavor::kBridge;
  const std::string prefix = bridge ? "iter_0000000/" : "release/";
  FolderPlan plan;
  const auto add = [&](std::string_view name, std::string content) {
    plan.small_files[prefix + std::string(name)] = std::move(content);
  };
  add(kDcpIndexFile, dcp_metadata(plan_records(checkpoint.model(), arrangement, prefix,
                                               max_shard_size, plan.weights)));
  // Core 0.15 needs the last two fields, and common.pt.
  add(kMegatronMarkerFile, json_text({{"sharded_backend", "torch_dist"},
                                      {"sharded_backend_version", 1},
                                      {"common_backend", "torch"},
                                      {"common_backend_version", 1}}));
  add(kCommonStateFile, torch_object_archive(megatron_common_state()));
  if (bridge) {
    plan.small_files[std::string(kTrainStateTrackerFile)] =
        torch_object_archive(bridge_train_state());
    add(kRunConfigFile,
        bridge_run_config(checkpoint.model(), output_config(checkpoint, arrangement), launch));
  }
  plan.small_files[std::string(kTrackerFile)] = bridge ? "0" : "release";
  add_hf_files(checkpoint, arrangement, fmt::format("{}{}/", prefix, kCarriedFolder), plan);
  return plan;
}

}  // namespace reloom
