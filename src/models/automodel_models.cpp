#include "models/automodel_models.h"

#include <algorithm>

namespace reloom {

bool automodel_resumes_as_held(const Family& family) {
  // The others that it has no model for are held as they are saved.
  return std::ranges::count(words_of("mixtral olmoe granitemoe qwen2_moe gemma3"),
                            family.model_type) > 0;
}

}  // namespace reloom
