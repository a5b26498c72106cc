#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "containers/container.h"
#include "containers/torch_values.h"

namespace reloom {
namespace pickle {
class Document;
}

// What torch.save wrote: a zip of one pickle and its storages, or the bare pickles of before
// PyTorch 1.6. Nothing is run. Values live as long as the file; tensors outlive it. Errors do not
// name the blob: the caller adds that, with in_context.
class TorchFile {
 public:
  static constexpr int64_t kMaxPickle = 256 * kMiB;

  explicit TorchFile(const BlobPtr& blob);
  // A record among others in the blob.
  TorchFile(BlobPtr blob, int64_t offset, int64_t length, int64_t max_pickle);
  TorchFile(TorchFile&&) noexcept;
  TorchFile& operator=(TorchFile&&) noexcept;
  ~TorchFile();

  [[nodiscard]] const pickle::Value& root() const;
  // The file's name when it was saved, less the suffix. It may be "archive", or empty.
  [[nodiscard]] std::string_view saved_name() const;
  // For pickle::to_json.
  [[nodiscard]] const pickle::Document& document() const;

  // Of a value for which is_torch_tensor holds. It has one chunk, with the CRC of its whole storage
  // and with no strides if it is row-major. Views and tied weights point into the same bytes.
  [[nodiscard]] ContainerTensor tensor(const pickle::Value& value) const;
  // Of a dict of tensors. Modules' `_extra_state` is left out; any other value is an error.
  [[nodiscard]] Container state_dict(const pickle::Value& dict) const;

 private:
  class Contents;

  BlobPtr blob_;
  std::unique_ptr<const Contents> contents_;
};

// By its first bytes.
bool starts_as_torch_file(const Blob& blob);
// Whether it is empty, or a zip that has no end, as when its writer was killed.
bool is_cut_short(const Blob& blob);

// The tensors of a file that is one flat state dict. Errors name the file.
Container read_torch_state_dict(const BlobPtr& blob);

}  // namespace reloom
