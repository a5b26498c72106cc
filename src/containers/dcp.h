#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "containers/container.h"

namespace reloom {

// PyTorch's distributed checkpoint: a pickled index, `.metadata`, over files of torch.save records.

// A record that holds a Python object and not a tensor. Megatron wraps each object in a list.
struct DcpObject {
  BlobPtr blob;
  int64_t offset = 0;
  int64_t length = 0;
};

struct DcpCheckpoint {
  Container tensors;
  std::map<std::string, DcpObject, std::less<>> objects;
  std::vector<std::string> unwanted;  // The keys that `wanted` turned down, sorted.
};

// Reads the index and checks that each file ends where its last record does. Reads no record, and
// opens no file that holds only unwanted keys. Chunks without elements are left out.
DcpCheckpoint read_dcp(const std::filesystem::path& folder,
                       const std::function<bool(std::string_view key)>& wanted);

// A key of the index. torch joins the keys of nested dicts by dots, and records where it did.
struct DcpKey {
  std::string outer;  // The dicts around it, such as "app.model.". Empty if that is not recorded.
  std::string name;   // Its key in the innermost one.
};

// The keys of the tensors. Opens no file but the index.
std::vector<DcpKey> list_dcp_tensors(const std::filesystem::path& folder);

// What `.metadata` says, for a writer.
struct DcpIndex {
  struct Place {
    size_t file = 0;  // Into `files`.
    int64_t offset = 0;
    int64_t length = 0;
  };
  struct Record {
    Box box;
    Place place;
  };
  struct TensorEntry {
    std::string key;
    DType dtype = DType::kBF16;
    Dims shape;
    std::vector<Record> records;
  };
  struct ObjectEntry {
    std::string key;
    Place place;  // Several objects may share one.
  };

  std::vector<std::string> files;
  std::vector<TensorEntry> tensors;
  std::vector<ObjectEntry> objects;
};

// The bytes of `.metadata`.
std::string dcp_metadata(const DcpIndex& index);

}  // namespace reloom
