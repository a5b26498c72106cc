#include "open/saves.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "open/deepspeed_save.h"
#include "open/rank_files.h"
#include "open/torch_saves.h"

namespace reloom {

Listing::Listing(fs::path path) : folder(std::move(path)), names(list_folder(folder)) {}

bool Listing::has(std::string_view name) const {
  return std::binary_search(names.begin(), names.end(), name);
}

const SaveForm* find_save_form(const Listing& listing) {
  // What a trainer resumes from comes before what it exports beside that.
  static const std::vector<const SaveForm*> kForms = {&kDeepSpeedSave, &kRankFilesForm,
                                                      &kTorchBinForm};
  const auto found =
      std::ranges::find_if(kForms, [&](const SaveForm* form) { return form->lies_in(listing); });
  return found == kForms.end() ? nullptr : *found;
}

}  // namespace reloom
