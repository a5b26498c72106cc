#include "models/family.h"
#include "models/modules/latent_attention.h"
#include "models/modules/moe.h"
#include "models/modules/mtp.h"
#include "models/modules/rope.h"

#include <algorithm>

namespace reloom {

bool Family::has(const Module& module) const {
  return std::ranges::find(modules, &module) != modules.end();
}

const ExpertRows* Family::find(ExpertForm form) const {
  const auto found = std::ranges::find(experts, form, &ExpertRows::form);
  return found == experts.end() ? nullptr : &*found;
}

std::vector<const Module*> modules_to_compare(const Family* family) {
  std::vector<const Module*> all = {&modules::decoder(),   &modules::latent_attention(),
                                    &modules::attention(), &modules::rope(),
                                    &modules::mlp(),       &modules::moe(),
                                    &modules::mtp()};
  if (family == nullptr) return all;
  for (const Module* module : family->modules) {
    if (std::ranges::find(all, module) == all.end()) all.push_back(module);
  }
  return all;
}

std::vector<std::string_view> words_of(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    words.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(words.back().size() + 1, text.size()));
  }
  return words;
}

}  // namespace reloom
