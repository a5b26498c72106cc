#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming): CLI11's own.
class App;
}  // namespace CLI

namespace reloom::cli {

// Declares and parses arguments. It confines CLI11, which is slow to compile, to one file.
class Arguments {
 public:
  // May throw Error, which is reported with the option's name.
  using Setter = std::function<void(const std::string& value)>;

  Arguments(const std::string& description, const std::string& version, const std::string& footer);

  [[nodiscard]] Arguments subcommand(const std::string& name, const std::string& description) const;

  void flag(const std::string& name, bool& value, const std::string& help) const;
  // A name without dashes is positional.
  void option(const std::string& name, const std::string& placeholder, Setter set,
              const std::string& help) const;
  // An option that may be given several times, with one value each.
  void repeated(const std::string& name, const std::string& placeholder,
                std::vector<std::string>& values, const std::string& help) const;
  void required(const std::string& name, const std::string& placeholder, std::string& value,
                const std::string& help) const;

  // False if it printed the help or the version instead. A usage error throws Error.
  [[nodiscard]] bool parse(const std::vector<std::string>& args) const;
  // Whether the parsed arguments named this subcommand.
  [[nodiscard]] bool chosen() const;

 private:
  explicit Arguments(std::shared_ptr<CLI::App> app) : app_(std::move(app)) {}
  std::shared_ptr<CLI::App> app_;
};

Arguments::Setter store_text(std::string& value);
Arguments::Setter store_size(std::int64_t& value);
// A whole number from 1 up.
int parse_positive(const std::string& text);

}  // namespace reloom::cli
