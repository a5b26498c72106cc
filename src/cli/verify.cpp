#include <algorithm>
#include <charconv>
#include <memory>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "cli/adapters.h"
#include "cli/comparing.h"
#include "cli/findings.h"
#include "cli/output.h"
#include "cli/subcommand.h"
#include "open/open_lone_adapter.h"
#include "verify/causes.h"

namespace reloom::cli {
namespace {

struct VerifyRequest {
  Overlays overlays;
  Overlays overlays_b;
  std::string a;
  std::string b;  // Empty to check `a` alone.
  VerifyOptions options;
  bool json = false;
};

double parse_number(const std::string& text) {
  double number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc() || stop != end) fail("'{}' is not a number such as 0.01 or 1e-6", text);
  return number;
}

std::string headline(const VerifyRequest& request, const Verdict& verdict, bool carried) {
  const bool alone = request.b.empty();
  if (!verdict.same && verdict.findings.empty()) return "Different: the logits are too far apart.";
  if (!verdict.same) {
    return (alone ? "Faulty: " : "Different: ") + count_of(std::ssize(verdict.findings), "finding");
  }
  if (alone && carried) {
    return "Sound, as far as a carried model shows: no NaN, and no infinity in a weight matrix.";
  }
  if (alone) return "Sound: it is complete, with no NaN, no infinity and no tensor of zeros.";
  const auto differs = [](const Finding& finding) { return finding.cause != cause::kExpertsAlike; };
  if (std::ranges::any_of(verdict.findings, differs))
    return "Close: values differ, but the logits pass.";
  return "Same: every weight matches, and every setting that affects the logits.";
}

void print_logits(const LogitsReport& logits) {
  print_line(fmt::format("Logits of {}: {}", count_of(logits.tokens, "token"),
                         logits.max_kl <= logits.max_kl_allowed ? "pass" : "fail"));
  print_line(fmt::format("  KL: max {:.3g}, mean {:.3g}, allowed {:.3g}", logits.max_kl,
                         logits.mean_kl, logits.max_kl_allowed));
  print_line(fmt::format("  largest difference {:.3g}, top-1 agreement {:.1f}%", logits.max_abs,
                         100 * logits.top1_agreement));
  if (!logits.first_difference.empty()) {
    print_line("  hidden states first part at " + logits.first_difference);
  }
}

// A comparison cannot tell which side is wrong.
void print_how_to_repair(const VerifyRequest& request, const OpenOptions& open) {
  const bool alone = request.b.empty();
  std::vector<std::string> words = {"reloom", "repair", request.a,
                                    "DST",    "--like", alone ? "BASE" : request.b};
  for (const std::string& patch : request.overlays.patches) {
    words.insert(words.end(), {"--patch", patch});
  }
  if (open.config) words.insert(words.end(), {"--config", open.config->string()});
  if (open.carry) words.emplace_back("--carry");
  if (!open.prefer.empty()) words.insert(words.end(), {"--prefer", open.prefer});
  print_line(alone ? "To undo faults of arrangement, given the model that it was trained from:"
                   : "To undo faults of arrangement, if the first has them (or swap the two):");
  print_line("  " + shell_words(words));
}

void print_text(const VerifyRequest& request, const Verdict& verdict, bool carried,
                const OpenOptions& open) {
  print_line(headline(request, verdict, carried));
  for (const std::string& line : summarise(verdict.findings)) print_line("  " + line);
  if (verdict.logits) {
    print_logits(*verdict.logits);
  } else if (request.options.logits || request.options.against) {
    print_line("Logits: not compared, because of these findings");
  }
  if (!request.overlays.lora && request.overlays_b.empty() &&
      std::ranges::any_of(verdict.findings, is_fault_of_arrangement)) {
    print_how_to_repair(request, open);
  }
}

int verify_adapters(const VerifyRequest& request, const Common& common) {
  if (request.options.logits || request.options.against || request.options.max_kl) {
    fail("two adapters are compared by their updates; for logits, merge one with --lora");
  }
  const Adapter a = open_noting(request.a, common, true);
  const Adapter b = open_noting(request.b, common, true);
  Verdict verdict;
  common.run([&](const RunOptions& run) { verdict = verify(a, b, run); });
  if (request.json) {
    print_verbatim(verdict_json(verdict));
  } else {
    print_line(verdict.same ? "Same: the adapters make the same update."
                            : "Different: " + count_of(std::ssize(verdict.findings), "finding"));
    for (const std::string& line : summarise(verdict.findings)) print_line("  " + line);
  }
  return verdict.same ? kDone : kDifferent;
}

// Empty if they are two adapters.
std::optional<std::pair<Weights, Weights>> open_models(const VerifyRequest& request,
                                                       const Common& common) {
  try {
    return {{open_side(request.a, common.with(request.overlays), /*tolerant=*/true),
             open_side(request.b, common.with(request.overlays_b), /*tolerant=*/true)}};
  } catch (const Error&) {
    if (!request.overlays.empty() || !request.overlays_b.empty() ||
        !names_adapter(request.a, common.open) || !names_adapter(request.b, common.open)) {
      throw;
    }
    return std::nullopt;
  }
}

int run_verify(const VerifyRequest& request, const Common& common) {
  Verdict verdict;
  bool carried = false;
  if (request.b.empty()) {
    if (!request.overlays_b.empty()) fail("--patch-b is for a second checkpoint; give --patch");
    OpenOptions options = common.with(request.overlays).open;
    options.tolerant = true;
    const Weights weights = Weights::open(request.a, options);
    common.print_notes(weights.notes());
    carried = optional_value<bool>(parse_json(weights.describe()), "carried").value_or(false);
    common.run([&](const RunOptions& run) { verdict = verify(weights, request.options, run); });
  } else if (const auto models = open_models(request, common)) {
    const Weights& a = models->first;
    const Weights& b = models->second;
    common.run([&](const RunOptions& run) { verdict = verify(a, b, request.options, run); });
  } else {
    return verify_adapters(request, common);
  }
  if (request.json) {
    print_verbatim(verdict_json(verdict));
  } else {
    print_text(request, verdict, carried, common.open);
  }
  return verdict.same ? kDone : kDifferent;
}

}  // namespace

Action declare_verify(const Arguments& arguments) {
  const auto request = std::make_shared<VerifyRequest>();
  VerifyOptions& options = request->options;
  arguments.required("A", "PATH", request->a, "A checkpoint, an adapter or a hub id");
  arguments.option("B", "PATH", store_text(request->b),
                   "Another, in any layout. Without it, A is checked alone");
  arguments.flag("--logits", options.logits, "Run both models, and compare their logits");
  arguments.option(
      "--against", "FILE", [&options](const std::string& text) { options.against = text; },
      "Run A, and compare with the input_ids and logits in a safetensors file");
  arguments.option(
      "--max-kl", "X", [&options](const std::string& text) { options.max_kl = parse_number(text); },
      "The largest KL of any token that passes. Default: by what is compared");
  request->overlays.declare(arguments, "A");
  request->overlays_b.declare_patches(arguments, "--patch-b", "B");
  arguments.flag("--json", request->json, "Print one JSON object, with every finding");
  return [request](const Common& common) { return run_verify(*request, common); };
}

}  // namespace reloom::cli
