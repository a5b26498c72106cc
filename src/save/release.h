#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

#include "checkpoint/checkpoint.h"

namespace reloom {

// A model that an output is to be like. Opening respells names and sets tensors aside, so this also
// has what its files hold.
class Release {
 public:
  // Throws unless a model can be written like it. The checkpoint must outlive this.
  explicit Release(const Checkpoint& checkpoint);
  Release(const Release&) = delete;
  Release& operator=(const Release&) = delete;
  ~Release() = default;

  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] const Model& model() const { return checkpoint_.model(); }
  [[nodiscard]] const Layout& layout() const { return checkpoint_.source->layout(); }
  [[nodiscard]] std::string name() const { return checkpoint_.path.string(); }
  // As config.json has it.
  [[nodiscard]] const std::shared_ptr<const Json>& config() const { return config_; }
  // All the tensors in its files, under their names there.
  [[nodiscard]] const Container& stored() const { return stored_; }
  // Those beside the config that describe its quantization.
  [[nodiscard]] const Companions& encoding_files() const { return encoding_files_; }

  // By its name in the layout. Null if there is none.
  [[nodiscard]] const StoredTensor* find(std::string_view name) const;
  // The entry of stored() for a tensor that was opened from it, under whatever name.
  [[nodiscard]] const Container::value_type& entry_of(const Container::value_type& opened) const;
  // The same for a key of the layout.
  [[nodiscard]] const Container::value_type& entry_of(const std::string& key) const;
  // For a tensor of the layout that has a codec.
  [[nodiscard]] const CodedTensor& cells_of(const StoredTensor& tensor) const;

 private:
  void check_encodings() const;

  const Checkpoint& checkpoint_;
  std::shared_ptr<const Json> config_;
  Container stored_;
  Companions encoding_files_;
  std::unordered_map<std::string_view, const StoredTensor*> by_name_;
  // By file and offset. It is filled only if opening changed a name.
  mutable std::map<std::pair<std::string, int64_t>, const Container::value_type*> by_place_;
};

}  // namespace reloom
