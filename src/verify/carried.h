#pragma once

#include <array>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "verify/diagnose.h"

namespace reloom {

// Whether both are carried. One of each kind is an error, since their parameters have no names in
// common.
bool are_carried(const Checkpoint& first, const Checkpoint& second);

// Compares two carried models tensor by tensor, under their names.
class CarriedComparison {
 public:
  CarriedComparison(const Checkpoint& first, const Checkpoint& second, Search search,
                    Runner& runner);

  // Its matches are by parameter of the views.
  [[nodiscard]] const Diagnosis& diagnosis() const { return diagnosis_; }
  // Of the floating-point tensors that both hold.
  [[nodiscard]] CheckedReader& view(size_t side) { return *views_[side]; }

  // The first model, with those tensors turned back that are stored transposed.
  [[nodiscard]] const Source& turned() const { return wholes_[0]->source(); }

  // What stands against undoing the matches, beyond their own doubts.
  [[nodiscard]] std::vector<std::string> doubts() const;
  // Those that differ and are taken as bytes.
  [[nodiscard]] std::vector<std::string> changed_opaque() const;

 private:
  CheckedReader& read(std::shared_ptr<const Source> source);
  void add(const std::string& name, std::string_view cause, std::string detail);
  void unpaired(const std::string& name, std::string_view cause, std::string detail);
  void other_shapes(const std::string& name);
  void transposed(const std::string& name);
  void pair(size_t index, size_t twin);
  void note_absence(size_t side, size_t index);
  void compare_bytes();
  void compare_floats(Search search);

  std::array<const Checkpoint*, 2> sides_;
  Runner& runner_;
  std::vector<std::shared_ptr<const Source>> sources_;
  std::deque<CheckedReader> readers_;
  std::array<CheckedReader*, 2> wholes_{};
  std::array<CheckedReader*, 2> views_{};
  // These are parameters of the first.
  std::vector<size_t> floats_;
  std::vector<size_t> opaque_;
  std::vector<size_t> opaque_turned_;  // Their shapes are each other's, transposed.
  std::vector<size_t> turned_;
  Diagnosis diagnosis_;
};

}  // namespace reloom
