#include "patches/patching.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "base/json.h"
#include "checkpoint/file_kinds.h"
#include "layouts/mtp.h"
#include "models/carried.h"
#include "patches/patched_source.h"
#include "patches/series_forms.h"

namespace reloom {
namespace {

// Each page takes a read or two from each.
constexpr size_t kMostPatches = 1024;

// The one that most values are in, or are decoded to.
DType commonest_dtype(const Source& source) {
  std::map<DType, int64_t> counts = {{DType::kBF16, 0}};
  for (size_t index = 0; const Parameter& parameter : source.model().parameters()) {
    const DType dtype = source.storage(index++).origin.dtype;
    if (is_weight_dtype(dtype)) counts[dtype] += parameter.values();
  }
  return std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; })
      ->first;
}

void apply_chain(Catalog catalog, std::vector<PatchFile> patches, Checkpoint& checkpoint) {
  const auto pages =
      std::make_shared<PatchedPages>(checkpoint, std::move(catalog), std::move(patches));
  const Source& base = *checkpoint.source;  // `pages` keeps it.
  std::shared_ptr<const Model> model = base.shared_model();
  Json config = *checkpoint.config;
  if (!pages->catalog().is_quantized() && holds_codec(base)) {
    erase_quantization(config);
    if (model->is_carried()) {
      model = std::make_shared<const Model>(model->model_type(), carried_settings(config),
                                            model->parameters());
    }
    checkpoint.details.erase("calibration");
    // A carried model takes these along, and engines would believe them.
    std::erase_if(checkpoint.companions,
                  [](const auto& file) { return describes_encoding(file.first); });
  }
  if (model->layers(Tower::kMtp) == 0 &&
      std::ranges::any_of(pages->catalog().series, &Series::mtp)) {
    checkpoint.notes.push_back(fmt::format("the checkpoint has no {}, so that of {} is left out",
                                           kMtpRule, pages->name()));
  }
  checkpoint.calibration = patched_calibration(pages, checkpoint.calibration);
  checkpoint.source = patched_source(pages, base, std::move(model));
  checkpoint.unmerged = nullptr;
  // Loaders cast to the dtype that a config states.
  if (const DType dtype = commonest_dtype(*checkpoint.source); dtype != commonest_dtype(base)) {
    write_dtype(info(dtype).torch, config);
  }
  checkpoint.config = std::make_shared<Json>(std::move(config));
}

}  // namespace

void apply_patches(std::span<const fs::path> files, Checkpoint& checkpoint) {
  if (files.size() > kMostPatches) {
    fail("{} patches are over the limit of {}; convert with some of them first", files.size(),
         kMostPatches);
  }
  if (files.empty()) return;
  // Patches of one catalog share one pass over each page. Another dtype starts another.
  Catalog shared;
  std::vector<PatchFile> chain;
  std::uint64_t before = 0;
  for (const fs::path& file : files) {
    if (is_folder(file)) fail("{} is a folder, and a patch is a file", file.string());
    checkpoint.inputs.push_back(fs::absolute(file));
    Catalog catalog;
    PatchFile patch(open_blob(file), catalog);
    if (&file == files.data()) before = patch.header().before;
    if (!chain.empty() && catalog != shared) {
      apply_chain(shared, std::exchange(chain, {}), checkpoint);
    }
    shared = std::move(catalog);
    chain.push_back(std::move(patch));
  }
  checkpoint.details[kPatchesDetail] =
      fmt::format("{}, from {:016x} to {:016x}", files.size(), before, chain.back().header().after);
  apply_chain(std::move(shared), std::move(chain), checkpoint);
}

}  // namespace reloom
