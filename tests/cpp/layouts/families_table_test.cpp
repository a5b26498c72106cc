// `make docs` runs this with RELOOM_WRITE_DOCS set, which writes the table in place of checking it.

#include <cstdlib>

#include "base/text.h"
#include "layouts/hooked.h"
#include "layouts/megatron/launch.h"
#include "layouts/openai.h"
#include "models/config.h"
#include "models/family.h"
#include "models/modules/decoder.h"
#include "models/presets.h"
#include "support/testing.h"

namespace reloom {
namespace {

std::string further_layouts(const Model& model) {
  std::vector<std::string> names;
  const auto attempt = [&](const char* name, const std::function<void()>& check) {
    try {
      check();
      names.push_back(fmt::format("`{}`", name));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal leaves it out.
    }
  };
  for (const auto& [name, flavor] : {std::pair{"megatron", MegatronFlavor::kMegatron},
                                     {"megatron-bridge", MegatronFlavor::kBridge},
                                     {"slime", MegatronFlavor::kSlime}}) {
    const MegatronFlavor asked = flavor;
    attempt(name, [&] {
      check_megatron_can_run(model, {asked, default_layer_keys(model, asked)});
    });
  }
  attempt("hooked", [&] { hooked_config(model); });
  attempt("openai", [&] { openai_config(model); });
  return join(names, ", ");
}

std::string row_of(const Family& family) {
  std::vector<std::string> parts;
  for (const Module* module : family.modules) {
    const bool listed = std::ranges::count(parts, module->name) > 0;
    if (module != &modules::decoder() && !listed) parts.emplace_back(module->name);
  }
  std::vector<std::string> presets;
  presets.reserve(family.presets.size());
  for (const Preset& preset : family.presets) presets.push_back(fmt::format("`{}`", preset.name));
  const Model tiny(read_config(find_preset(family.presets.back().name).value_or(Json())));
  return fmt::format("| `{}` | {} | {} | {} |\n", family.model_type, join(parts, ", "),
                     further_layouts(tiny), join(presets, ", "));
}

TEST(Docs, ListTheFamilies) {
  std::vector<std::string> rows;
  for (const Family& family : families()) rows.push_back(row_of(family));
  std::ranges::sort(rows);
  const std::string table =
      "| `model_type` | Modules | Further layouts | Presets |\n|---|---|---|---|\n" +
      join(rows, "");

  const fs::path page = fixture("../../docs/families.md");
  std::string text = read_file(page, 1 << 20);
  const size_t start = text.find("| `model_type` |");
  ASSERT_NE(start, std::string::npos);
  const size_t length = text.find("\n\n", start) + 1 - start;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no thread sets a variable.
  if (std::getenv("RELOOM_WRITE_DOCS") != nullptr) {
    fs::remove(page);
    write_file(page, text.replace(start, length, table), false);
  } else {
    EXPECT_EQ(text.substr(start, length), table) << "run `make docs`";
  }
}

}  // namespace
}  // namespace reloom
