#pragma once

#include <memory>

#include "models/module.h"
#include "runtime/step.h"

// Which code computes which module.
namespace reloom {

class Stream;

bool has_forward_pass(const Module& module);
// Null for a module that another's step computes, or that plays no part in the logits of text.
std::unique_ptr<Step> make_step(const Module& module, const PassContext& pass);
std::unique_ptr<Stream> make_stream(const PassContext& pass);

}  // namespace reloom
