#pragma once

#include <optional>
#include <string>

#include "base/runner.h"
#include "publish/publishing.h"
#include "publish/staging.h"

namespace reloom {

// Where output that can be resumed or shared is built: a hidden folder named after the destination,
// which holds one stage.
//
// It takes no locks. The stage's name is unique, and every path that a run uses goes through it. So
// renaming the stage, to publish it or to discard it, succeeds for one run only and shuts all the
// others out. Until then, runs with the same recipe write the same bytes.
class Workspace {
 public:
  // Finds an earlier run's, and changes nothing. `destination` is resolved.
  Workspace(fs::path destination, std::string recipe, bool flush);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  [[nodiscard]] const fs::path& path() const { return folder_; }
  [[nodiscard]] const std::string& run() const { return run_; }
  [[nodiscard]] fs::path output() const;
  [[nodiscard]] fs::path journal() const { return stage_ / "journal"; }
  // Looks again, and tells whether there is one.
  bool find();
  // False once another run has published or discarded it.
  [[nodiscard]] bool exists() const;
  // How this recipe differs from the stage's. Empty if it does not.
  [[nodiscard]] std::string change() const;

  // Throws if a run is seen to be at the same work. One on another machine counts only if it wrote
  // in the last minute, and if this run would discard its work.
  void check_alone(const std::optional<Part>& part, bool discards) const;
  // Clears up after a run that was killed, and tells how far it had come with publishing.
  Publishing recover();
  // Whether the destination is the untouched output of this same recipe. That is noted in an
  // extended attribute, so it is false where the file system has none.
  [[nodiscard]] bool was_published() const;
  // False if another run's came first, which is then the one that this object stands for.
  bool create(const Destination& destination, const std::optional<Part>& part);
  void enter(const std::optional<Part>& part);

  // Marks are facts that any run may state, and that hold from then on.
  void mark(const std::string& fact) const;
  [[nodiscard]] bool is_marked(const std::string& fact) const;
  // Marks the part as done, and tells whether all are.
  [[nodiscard]] bool check_in(const Part& part) const;

  // True for one run only, which may then publish.
  bool claim();
  void publish(const Destination& destination);
  [[nodiscard]] bool is_claimed() const { return claimed_; }
  // With all that is in it, unless another run has renamed it first. It polls the runner, if given.
  void remove(const Runner* runner);

 private:
  [[nodiscard]] std::string receipt(const fs::path& output) const;
  bool rename_stage(const std::string& name);

  fs::path destination_;
  std::string recipe_;
  bool flush_;
  std::string run_;
  std::optional<MadeFolders> parents_;
  fs::path folder_;
  fs::path stage_;        // Empty if there is none.
  std::string presence_;  // Our mark, while we run.
  bool claimed_ = false;
};

}  // namespace reloom
