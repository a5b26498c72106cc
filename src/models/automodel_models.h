#pragma once

#include "models/family.h"

namespace reloom {

// Whether NeMo Automodel trains transformers' model of this family, and so resumes only from that
// model's names in memory. Its own models map the released names.
bool automodel_resumes_as_held(const Family& family);

}  // namespace reloom
