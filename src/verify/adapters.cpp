#include "verify/adapters.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "models/tensor_names.h"
#include "verify/causes.h"

namespace reloom {

size_t AdapterSide::index_of(const Parameter& parameter) const {
  const Model& model = adapter_.model();
  if (const std::optional<size_t> own = model.find(parameter.name)) return *own;
  if (!model.is_carried() && parameter.name == "head") return model.head();
  const auto embedding =
      std::ranges::find_if(model.parameters(), is_embedding_name, &Parameter::name);
  if (!is_head_name(parameter.name) || embedding == model.parameters().end()) {
    fail("the model of {} has no {}; the adapters are not of one base", adapter_.path.string(),
         parameter.name);
  }
  return static_cast<size_t>(embedding - model.parameters().begin());
}

Verdict verify_adapters(const LoneAdapter& a, const LoneAdapter& b, const RunOptions& run) {
  Runner runner(run);
  const Model& model =
      a.model().parameters().size() >= b.model().parameters().size() ? a.model() : b.model();
  const AdapterSide first(a);
  const AdapterSide second(b);
  Verdict verdict;
  for (const char* name : {"score", "score.bias"}) {
    const bool in_first = a.model().find(name).has_value();
    if (in_first == b.model().find(name).has_value()) continue;
    verdict.findings.push_back(
        {name, std::string(cause::kMissing),
         fmt::format("only the {} adapter has it", in_first ? "first" : "second")});
  }
  if (!verdict.findings.empty()) return verdict;
  for (const Parameter& parameter : model.parameters()) {
    const Dims& ours = a.model()[first.index_of(parameter)].shape;
    const Dims& theirs = b.model()[second.index_of(parameter)].shape;
    if (ours == theirs) continue;
    verdict.findings.push_back({parameter.name, std::string(cause::kConfig),
                                fmt::format("the first adapter is for a shape of {}, and the "
                                            "second for {}",
                                            to_string(ours), to_string(theirs))});
  }
  if (!verdict.findings.empty()) return verdict;

  // Each has a cache of factors.
  const int workers = runner.workers_for(48 * kMiB);
  std::vector<FactorCache> caches(static_cast<size_t>(workers));
  std::vector<std::optional<Finding>> found(model.parameters().size());
  runner.expect(std::ssize(found));
  runner.for_each(found.size(), workers, [&](size_t parameter, size_t worker) {
    found[parameter] = compare_updates(first, second, model, parameter, caches[worker]);
    runner.advance(1);
  });
  for (std::optional<Finding>& finding : found) {
    if (finding) verdict.findings.push_back(std::move(*finding));
  }
  std::ranges::move(compare_saved_values(first, second, model, runner),
                    std::back_inserter(verdict.findings));
  verdict.same = std::ranges::all_of(
      verdict.findings, [](const Finding& finding) { return finding.cause == cause::kSetAside; });
  return verdict;
}

}  // namespace reloom
