#include "cli/arguments.h"

#include <CLI/CLI.hpp>
#include <limits>

#include "base/error.h"
#include "base/text.h"
#include "cli/output.h"

namespace reloom::cli {
namespace {

// An empty value is most often an unset shell variable, and must not pass for "the default".
CLI::Option* add_value(CLI::App& app, const std::string& name, const std::string& placeholder,
                       Arguments::Setter set, const std::string& help) {
  const auto checked = [name, set = std::move(set)](const CLI::results_t& values) {
    for (const std::string& value : values) {
      if (value.empty()) fail("{} is empty", name);
      in_context(name, [&] { set(value); });
    }
    return true;
  };
  return app.add_option(name, CLI::callback_t(checked), help)->type_name(placeholder);
}

}  // namespace

Arguments::Arguments(const std::string& description, const std::string& version,
                     const std::string& footer)
    : app_(std::make_shared<CLI::App>(description, "reloom")) {
  app_->set_version_flag("--version", version, "Print the version and exit");
  app_->require_subcommand(0, 1);
  app_->footer(footer);
}

Arguments Arguments::subcommand(const std::string& name, const std::string& description) const {
  return Arguments(std::shared_ptr<CLI::App>(app_, app_->add_subcommand(name, description)));
}

void Arguments::flag(const std::string& name, bool& value, const std::string& help) const {
  app_->add_flag(name, value, help);
}

void Arguments::option(const std::string& name, const std::string& placeholder, Setter set,
                       const std::string& help) const {
  add_value(*app_, name, placeholder, std::move(set), help);
}

void Arguments::repeated(const std::string& name, const std::string& placeholder,
                         std::vector<std::string>& values, const std::string& help) const {
  const auto add = [&values](const std::string& text) { values.push_back(text); };
  add_value(*app_, name, placeholder, add, help)->take_all();
}

void Arguments::required(const std::string& name, const std::string& placeholder,
                         std::string& value, const std::string& help) const {
  add_value(*app_, name, placeholder, store_text(value), help)->required();
}

bool Arguments::parse(const std::vector<std::string>& args) const {
  try {
    app_->parse(std::vector<std::string>(args.rbegin(), args.rend()));
    if (app_->get_subcommands().empty()) throw CLI::RequiredError("A subcommand");
    return true;
  } catch (const CLI::CallForHelp&) {
    print_verbatim(app_->help());
  } catch (const CLI::CallForVersion& version) {
    print_line(version.what());
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> named = app_->get_subcommands();
    fail("{}; see 'reloom {}--help'", error.what(),
         named.empty() ? "" : named.front()->get_name() + " ");
  }
  return false;
}

bool Arguments::chosen() const { return app_->parsed(); }

Arguments::Setter store_text(std::string& value) {
  return [&value](const std::string& text) { value = text; };
}

Arguments::Setter store_size(std::int64_t& value) {
  return [&value](const std::string& text) { value = parse_size(text); };
}

int parse_positive(const std::string& text) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  const std::int64_t number = parse_count(text).value_or(0);
  if (number < 1 || number > kLargest) {
    fail("'{}' is not a whole number from 1 to {}", text, kLargest);
  }
  return static_cast<int>(number);
}

}  // namespace reloom::cli
