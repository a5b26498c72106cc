// GPTQ as AutoGPTQ and GPTQModel declare it, AWQ as AutoAWQ does, and AutoRound's use of both.

#include "codecs/gptq.h"

#include <algorithm>
#include <optional>

#include "base/json.h"
#include "codecs/dialect.h"
#include "codecs/dialects/settings.h"

namespace reloom {
namespace {

// Under the first of a setting's names that is there.
const Json* find_any(const Json& settings, Words keys) {
  for (const std::string_view key : keys) {
    if (const Json* value = find_value(settings, key)) return value;
  }
  return nullptr;
}

// Whether each of the keys that is there holds this word.
bool says_only(const Json& settings, Words keys, std::string_view word) {
  return std::ranges::all_of(keys, [&](std::string_view key) {
    const Json* value = find_value(settings, key);
    return value == nullptr || (value->is_string() && word_of(settings, key) == word);
  });
}

std::optional<GptqForm::Packing> auto_rounds_packing(const Json& settings) {
  // Early versions called it the backend.
  const std::string format = word_of(settings, "packing_format", word_of(settings, "backend"));
  if (format == "auto_round:auto_gptq" || format == "auto_round:gptq")
    return GptqForm::Packing::kGptq;
  if (format == "auto_round:auto_awq" || format == "auto_round:awq") return GptqForm::Packing::kAwq;
  if (format == "auto_round" || format == "auto_round:gptqmodel")
    return GptqForm::Packing::kGptqSecond;
  return std::nullopt;
}

// Marlin, BitBLAS, GEMV and the rest arrange the same planes in other ways.
std::optional<GptqForm::Packing> packing_of(const Json& settings) {
  const std::string method = word_of(settings, "quant_method");
  if (method == "auto-round") return auto_rounds_packing(settings);
  if (!says_only(settings, {"method"}, method)) return std::nullopt;
  if (method == "awq") {
    const bool gemm = says_only(settings, {"version", "format", "checkpoint_format"}, "gemm") &&
                      word_of(settings, "backend") != "llm-awq" &&
                      says_only(settings, {"pack_method"}, "reorder");  // Quark's key.
    return gemm ? std::optional(GptqForm::Packing::kAwq) : std::nullopt;
  }
  if (method != "gptq") return std::nullopt;
  if (says_only(settings, {"format", "checkpoint_format"}, "gptq")) return GptqForm::Packing::kGptq;
  if (says_only(settings, {"format", "checkpoint_format"}, "gptq_v2"))
    return GptqForm::Packing::kGptqSecond;
  return std::nullopt;
}

// Whether the model computes with more than its decoded weights, or packs them otherwise.
bool has_extras(const Json& settings) {
  const auto has = [&](std::string_view key) {
    const Json* value = find_value(settings, key);
    return value != nullptr && is_set(*value);
  };
  const Json* activation_bits = find_value(settings, "act_bits");
  return std::ranges::any_of(Words{"is_marlin_format", "activation", "adapter", "super_bits"},
                             has) ||
         (activation_bits != nullptr && *activation_bits < 16) ||
         !says_only(settings, {"pack_dtype"}, "int32") ||
         !says_only(settings, {"data_type"}, "int");
}

const Json* bits_in(const Json& settings) { return find_any(settings, {"bits", "w_bit", "wbits"}); }

// `usual` fills in what the settings leave out. Empty for any that are not decoded.
std::optional<GptqForm::Sizes> read_sizes(const Json& settings, GptqForm::Packing packing,
                                          GptqForm::Sizes usual) {
  constexpr int64_t kLargestGroup = int64_t{1} << 24;
  if (has_extras(settings)) return std::nullopt;
  if (const Json* bits = bits_in(settings)) {
    const auto is = [&](int width) { return *bits == width; };
    const bool known = is(4) || (packing != GptqForm::Packing::kAwq && (is(2) || is(3) || is(8)));
    if (!known) return std::nullopt;
    usual.bits = bits->get<int>();
  }
  if (const Json* size = find_any(settings, {"group_size", "q_group_size"})) {
    if (!size->is_number()) return std::nullopt;
    const auto group = json_as<int64_t>(*size, "group_size");
    if (group == 0) return std::nullopt;  // AutoRound's single scale.
    if (group < -1 || group > kLargestGroup) {
      fail("group_size is {}; it must be -1, or from 1 to {}", group, kLargestGroup);
    }
    usual.group = group == -1 ? Block::kAll : group;
  }
  return usual;
}

// False if some module's are not decoded.
bool add_overrides(const Json& modules, GptqForm& form) {
  constexpr size_t kMostOverrides = 64;
  if (!modules.is_object()) return modules.empty();
  for (const auto& [pattern, own] : modules.items()) {
    const Json* bits = bits_in(own);
    if (pattern.starts_with("-:") || (bits != nullptr && *bits >= 16)) continue;  // Not quantized.
    const auto sizes = read_sizes(own, form.packing, form.sizes);
    if (!sizes || find_any(own, {"format", "checkpoint_format", "method"}) != nullptr) return false;
    if (*sizes != form.sizes && std::ranges::count(form.overrides, *sizes) == 0) {
      form.overrides.push_back(*sizes);
    }
    if (form.overrides.size() > kMostOverrides) return false;
  }
  return true;
}

std::optional<GptqForm> read_gptq_form(const Json& settings) {
  const auto packing = packing_of(settings);
  if (!packing || (*packing != GptqForm::Packing::kAwq && bits_in(settings) == nullptr)) {
    return std::nullopt;
  }
  const auto sizes = read_sizes(settings, *packing, {});
  if (!sizes) return std::nullopt;
  GptqForm form{*packing, *sizes};
  const Json* symmetric = find_value(settings, "sym");
  form.symmetric =
      *packing != GptqForm::Packing::kAwq && (symmetric == nullptr || *symmetric != false);
  for (const std::string_view key : {"dynamic", "extra_config"}) {
    const Json* modules = find_value(settings, key);
    if (modules != nullptr && !add_overrides(*modules, form)) return std::nullopt;
  }
  form.settings = std::make_shared<const Json>(settings);
  return form;
}

// Whether any module's columns may be out of the order of their groups.
bool reorders(const Json& settings) {
  const auto says_so = [](const Json& own) {
    const Json* order = find_value(own, "desc_act");
    return order != nullptr && *order != false;
  };
  const Json* modules = find_value(settings, "dynamic");
  return says_so(settings) ||
         (modules != nullptr && std::any_of(modules->begin(), modules->end(), says_so));
}

class GptqDialect final : public Dialect {
 public:
  explicit GptqDialect(bool awq)
      : Dialect(awq ? "awq" : "gptq",
                awq ? "awq in the gemm version" : "gptq and gptq_v2 in 2, 3, 4 or 8 bits"),
        awq_(awq) {}

  [[nodiscard]] std::vector<CodecPtr> usual() const override {
    return {gptq_codec({awq_ ? GptqForm::Packing::kAwq : GptqForm::Packing::kGptq, {}, !awq_})};
  }

  [[nodiscard]] std::vector<CodecPtr> read(const Json& settings) const override {
    std::optional<GptqForm> form = read_gptq_form(settings);
    if (!form || (form->packing == GptqForm::Packing::kAwq) != awq_) return {};
    std::vector<CodecPtr> declared;
    if (awq_ || !reorders(settings)) declared.push_back(gptq_codec(*form));
    form->indexed = true;
    if (!awq_) declared.push_back(gptq_codec(*form));
    return declared;
  }

  [[nodiscard]] Json write(const CodecUsage& usage) const override {
    const GptqForm* form = gptq_form(*usage.groups.front().codec);
    return form != nullptr && form->settings ? *form->settings : Json();
  }

 private:
  bool awq_;
};

}  // namespace

DialectPtr gptq_dialect() { return std::make_shared<GptqDialect>(false); }

DialectPtr awq_dialect() { return std::make_shared<GptqDialect>(true); }

}  // namespace reloom
