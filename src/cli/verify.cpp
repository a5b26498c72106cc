#include <memory>

#include "base/error.h"
#include "base/json.h"
#include "cli/comparing.h"
#include "cli/output.h"
#include "cli/subcommand.h"

namespace reloom::cli {
namespace {

struct Request {
  std::string a;
  std::string b;
  bool json = false;
};

void print_json(const Verdict& verdict) {
  Json findings = Json::array();
  for (const Finding& finding : verdict.findings) {
    findings.push_back(
        {{"parameter", finding.parameter}, {"cause", finding.cause}, {"detail", finding.detail}});
  }
  print_verbatim(json_text({{"same", verdict.same}, {"findings", findings}}));
}

void print_text(const Verdict& verdict) {
  print_line(verdict.same ? "Same: every weight matches, and every setting that affects the logits."
                          : "Different: " + count_of(std::ssize(verdict.findings), "finding"));
  for (const std::string& line : summarise(verdict.findings)) print_line("  " + line);
}

Weights open_side(const std::string& path, const Common& common) {
  Weights weights = open_to_compare(path, common.open);
  std::vector<std::string> notes = weights.notes();
  for (std::string& note : notes) note = fmt::format("{} (in {})", note, path);
  common.print_notes(notes);
  return weights;
}

int compare(const Request& request, const Common& common) {
  const Weights a = open_side(request.a, common);
  const Weights b = open_side(request.b, common);
  Verdict verdict;
  common.run([&](const RunOptions& run) { verdict = verify(a, b, run); });
  if (request.json) {
    print_json(verdict);
  } else {
    print_text(verdict);
  }
  return verdict.same ? kDone : kDifferent;
}

}  // namespace

Action declare_verify(const Arguments& arguments) {
  const auto request = std::make_shared<Request>();
  arguments.required("A", "PATH", request->a, "A checkpoint or a hub id");
  arguments.required("B", "PATH", request->b, "Another, in any layout");
  arguments.flag("--json", request->json, "Print one JSON object, with every finding");
  return [request](const Common& common) { return compare(*request, common); };
}

}  // namespace reloom::cli
