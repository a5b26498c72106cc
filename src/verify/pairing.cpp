#include "verify/pairing.h"

#include "layouts/mtp.h"
#include "verify/causes.h"
#include "verify/health.h"

namespace reloom {
namespace {

class Pairer {
 public:
  Pairer(CheckedReader& first, CheckedReader& second, Runner& runner)
      : readers_{&first, &second}, runner_(runner) {}

  Pairing run() && {
    for (size_t side = 0; side < 2; ++side) {
      const Model& own = source(side).model();
      const Model& other = source(1 - side).model();
      std::vector<size_t> lone_mtp;
      for (size_t index = 0; index < own.parameters().size(); ++index) {
        if (own[index].is_mtp() && other.layers(Tower::kMtp) == 0) {
          lone_mtp.push_back(index);
        } else if (const std::optional<size_t> twin = other.find(own[index].name); !twin) {
          note_absence(side, index);
        } else if (side == 0) {
          pair(index, *twin);
        }
      }
      if (!lone_mtp.empty()) set_aside(side, lone_mtp);
    }
    return std::move(pairing_);
  }

 private:
  [[nodiscard]] const Source& source(size_t side) const { return readers_[side]->source(); }

  void unpaired(const Parameter& parameter, std::string_view cause, std::string detail) {
    pairing_.findings.push_back({parameter.name, std::string(cause), std::move(detail)});
    pairing_.alike = false;
  }

  void pair(size_t index, size_t twin) {
    const Parameter& own = source(0).model()[index];
    const Parameter& other = source(1).model()[twin];
    if (own.size != other.size) {
      unpaired(own, cause::kConfig,
               fmt::format("shape {} in the first, {} in the second", to_string(own.shape),
                           to_string(other.shape)));
    } else if (const Flaws& flaws = source(0).flaws(index); !flaws.missing.empty()) {
      unpaired(own, cause::kMissing, "in the first, " + flaws.missing);
    } else if (const Flaws& theirs = source(1).flaws(twin); !theirs.missing.empty()) {
      unpaired(own, cause::kMissing, "in the second, " + theirs.missing);
    } else {
      pairing_.pairs.push_back({index, twin});
    }
  }

  void note_absence(size_t side, size_t index) {
    const Model& model = source(side).model();
    std::string detail = fmt::format("only in the {}", kSides[side]);
    const std::optional<size_t> original = model[index].original;
    if (original && source(side).flaws(index).missing.empty() &&
        source(side).flaws(*original).missing.empty()) {
      const ParameterPair copy{index, *original};
      if (compare_values(*readers_[side], *readers_[side], {&copy, 1}, runner_)[0].count == 0)
        return;
      detail += fmt::format(", where it is no copy of the {}", model[*original].name);
    }
    unpaired(model[index], cause::kMissing, std::move(detail));
  }

  void set_aside(size_t side, std::span<const size_t> parameters) {
    pairing_.findings.push_back({std::string(kMtpRule), std::string(cause::kSetAside),
                                 fmt::format("only in the {}", kSides[side])});
    for (Finding& finding : check_health(*readers_[side], parameters, runner_)) {
      // A comparison lets an untrained bias pass.
      if (finding.cause == cause::kAllZero) continue;
      finding.detail = fmt::format("in the {}, {}", kSides[side], finding.detail);
      pairing_.findings.push_back(std::move(finding));
    }
  }

  std::array<CheckedReader*, 2> readers_;
  Runner& runner_;
  Pairing pairing_;
};

}  // namespace

Pairing pair_parameters(CheckedReader& first, CheckedReader& second, Runner& runner) {
  return Pairer(first, second, runner).run();
}

}  // namespace reloom
