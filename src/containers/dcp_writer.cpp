#include <map>

#include "containers/dcp.h"
#include "containers/pickle_writer.h"

namespace reloom {
namespace {

using pickle::Op;
using Slot = pickle::Writer::Slot;

constexpr std::string_view kMetadataModule = "torch.distributed.checkpoint.metadata";

// A string or a global that is spelled out once.
struct Name {
  std::string_view text;
  std::string_view module{};  // Empty for a string.
  Slot slot{};
};

class IndexWriter {
 public:
  explicit IndexWriter(const DcpIndex& index) : index_(index) {
    for (const std::string& file : index.files) files_.push_back({file});
    for (const auto& tensor : index.tensors) tensor_keys_.push_back({tensor.key});
    for (const auto& object : index.objects) object_keys_.push_back({object.key});
  }

  std::string write() && {
    Name metadata{"Metadata", kMetadataModule};
    begin_instance(metadata);
    out_.text("state_dict_metadata");
    write_descriptions();
    out_.text("planner_data");
    out_.op(Op::kNone);
    out_.text("storage_data");
    write_records();
    out_.text("storage_meta");
    out_.op(Op::kNone);
    out_.text("version");
    out_.text("1.0.0");
    end_instance();
    return std::move(out_).finish();
  }

 private:
  void put(Name& name) {
    out_.shared(name.slot, [&] {
      name.module.empty() ? out_.text(name.text) : out_.global(name.module, name.text);
    });
  }

  void begin_dict() {
    out_.op(Op::kEmptyDict);
    out_.op(Op::kMark);
  }
  void new_object(Name& type) {
    put(type);
    out_.op(Op::kEmptyTuple);
    out_.op(Op::kNewObj);
  }
  void begin_instance(Name& type) {
    new_object(type);
    begin_dict();
  }
  void end_instance() {
    out_.op(Op::kSetItems);
    out_.op(Op::kBuild);
  }
  void call_with_one() {
    out_.op(Op::kTuple1);
    out_.op(Op::kReduce);
  }

  void put_size(Name& attribute, const Dims& dims) {
    put(attribute);
    put(size_type_);
    out_.tuple(dims);
    call_with_one();
  }

  // The state has five items, the one length that every version of torch accepts.
  void write_properties(DType dtype) {
    Name type{"TensorProperties", kMetadataModule};
    new_object(type);
    out_.op(Op::kMark);
    out_.global("torch", info(dtype).torch);
    out_.global("torch.serialization", "_get_layout");
    out_.text("torch.strided");
    call_with_one();
    out_.boolean(false);  // requires_grad
    out_.global(kMetadataModule, "_MEM_FORMAT_ENCODING");
    out_.integer(0);  // Contiguous.
    call_with_one();
    out_.boolean(false);  // pin_memory
    out_.op(Op::kTuple);
    out_.op(Op::kBuild);
  }

  void write_description(const DcpIndex::TensorEntry& tensor) {
    begin_instance(tensor_type_);
    put(properties_);
    out_.shared(dtypes_[tensor.dtype], [&] { write_properties(tensor.dtype); });
    put_size(size_, tensor.shape);
    put(chunks_);
    out_.op(Op::kEmptyList);
    out_.op(Op::kMark);
    for (const DcpIndex::Record& record : tensor.records) {
      begin_instance(chunk_type_);
      put_size(offsets_, record.box.origin);
      put_size(sizes_, record.box.shape);
      end_instance();
    }
    out_.op(Op::kAppends);
    end_instance();
  }

  void write_descriptions() {
    begin_dict();
    for (size_t i = 0; i < index_.tensors.size(); ++i) {
      put(tensor_keys_[i]);
      write_description(index_.tensors[i]);
    }
    for (Name& key : object_keys_) {
      put(key);
      new_object(bytes_type_);
    }
    out_.op(Op::kSetItems);
  }

  // `origin` is null for an object.
  void write_record(Name& key, const Dims* origin, const DcpIndex::Place& place) {
    if (place.file >= files_.size()) fail("a record of '{}' is in no listed file", key.text);
    begin_instance(index_type_);
    put(fqn_);
    put(key);
    put(hint_);
    out_.op(Op::kNone);
    if (origin != nullptr) put_size(offset_, *origin);
    end_instance();

    begin_instance(place_type_);
    put(path_);
    put(files_[place.file]);
    put(offset_);
    out_.integer(place.offset);
    put(length_);
    out_.integer(place.length);
    end_instance();
  }

  void write_records() {
    begin_dict();
    for (size_t i = 0; i < index_.tensors.size(); ++i) {
      for (const DcpIndex::Record& record : index_.tensors[i].records) {
        write_record(tensor_keys_[i], &record.box.origin, record.place);
      }
    }
    for (size_t i = 0; i < index_.objects.size(); ++i) {
      write_record(object_keys_[i], nullptr, index_.objects[i].place);
    }
    out_.op(Op::kSetItems);
  }

  const DcpIndex& index_;
  pickle::Writer out_;
  std::vector<Name> files_;
  std::vector<Name> tensor_keys_;
  std::vector<Name> object_keys_;
  std::map<DType, Slot> dtypes_;

  Name tensor_type_{"TensorStorageMetadata", kMetadataModule};
  Name bytes_type_{"BytesStorageMetadata", kMetadataModule};
  Name chunk_type_{"ChunkStorageMetadata", kMetadataModule};
  Name index_type_{"MetadataIndex", kMetadataModule};
  Name place_type_{"_StorageInfo", "torch.distributed.checkpoint.filesystem"};
  Name size_type_{"Size", "torch"};
  Name properties_{"properties"};
  Name size_{"size"};
  Name chunks_{"chunks"};
  Name offsets_{"offsets"};
  Name sizes_{"sizes"};
  Name fqn_{"fqn"};
  Name hint_{"index"};
  Name path_{"relative_path"};
  Name offset_{"offset"};
  Name length_{"length"};
};

}  // namespace

std::string dcp_metadata(const DcpIndex& index) { return IndexWriter(index).write(); }

}  // namespace reloom
