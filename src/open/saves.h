#pragma once

#include <span>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"

// The forms in which trainers store a state dict: see docs/saves.md.
namespace reloom {

// A folder and the sorted names in it, listed once: a step may hold thousands of files.
struct Listing {
  explicit Listing(fs::path path);

  [[nodiscard]] bool has(std::string_view name) const;

  fs::path folder;
  std::vector<std::string> names;
};

struct SaveForm {
  std::string_view layout;  // Both as `reloom inspect` shows them.
  std::string_view format;
  // By names alone. True of an unfinished save too.
  bool (*lies_in)(const Listing& listing) = nullptr;
  // Why the save cannot be whole, as a clause such as "it lacks the file of rank 3". Empty if it
  // may be. It is asked of many steps, so it reads little.
  std::string (*lack)(const Listing& listing) = nullptr;
  // The weights, under the state dict's own names. It counts what it leaves out in the checkpoint,
  // and may add notes and details.
  Container (*read)(const Listing& listing, Checkpoint& checkpoint) = nullptr;
};

// The first form that lies in the folder, or null.
const SaveForm* find_save_form(const Listing& listing);

}  // namespace reloom
