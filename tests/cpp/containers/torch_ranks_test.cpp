#include "containers/torch_ranks.h"

#include <string>

#include "containers/damage.h"
#include "containers/rank_pickles.h"
#include "containers/torch_search.h"

namespace reloom {
namespace {

std::string pickled(const std::string& name) { return fixture_bytes("rank-pickles/" + name); }

std::string refusal(const std::string& pickle) {
  try {
    find_state_dict(archive_around(pickle));
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(TorchRanks, SurviveDamagedPickles) {
  for (const std::string name : {"shard", "packed", "sharded-tensor", "fsdp-tp", "two-cuts"}) {
    SCOPED_TRACE(name);
    expect_damage_is_survived(pickled(name + ".pkl"), 400, [](const std::string& bytes) {
      require_in_bounds(read_torch_rank(archive_around(bytes), 0));
    });
  }
}

TEST(TorchSearch, SurvivesDamagedFiles) {
  expect_damage_is_survived(pickled("nested.pkl"), 400, [](const std::string& bytes) {
    require_in_bounds(find_state_dict(archive_around(bytes)).tensors);
  });
  expect_damage_is_survived(pickled("bare.bin"), 400, [](const std::string& bytes) {
    require_in_bounds(find_state_dict(string_blob("bare", bytes)).tensors);
  });
}

TEST(TorchSearch, EndsOnCyclesAndOnSharedLists) {
  const std::string start = "\x80\x04";
  const std::string first(1, '\0');
  EXPECT_THAT(refusal(start + "}\x94(U\x01xh" + first + "u."), testing::HasSubstr("no model's"));
  // Each list holds the one before 200 times.
  std::string lists = start + "]\x94";
  for (char level = 0; level < 7; ++level) {
    lists += "0]\x94(";
    for (int copy = 0; copy < 200; ++copy) lists += {'h', level};
    lists += "e";
  }
  EXPECT_THAT(refusal(lists + "."), testing::HasSubstr("no model's"));
}

TEST(TorchSearch, RefusesWhatIsPastItsLimits) {
  std::string wrapped = "N";
  for (int depth = 0; depth < 9; ++depth) {
    wrapped.insert(0, "ctorch._utils\n_rebuild_parameter\n").append("\x85R");
  }
  EXPECT_THAT(refusal("\x80\x02}U\x03x.y" + wrapped + "s."), testing::HasSubstr("8 wrappers"));
  const std::string long_name = std::string("X\x01\x04\0\0x.", 7) + std::string(1023, 'y');
  const std::string tensor = "ctorch._utils\n_rebuild_tensor_v2\n)R";
  EXPECT_THAT(refusal("\x80\x02}" + long_name + tensor + "s."), testing::HasSubstr("1024 bytes"));
  const std::string factor = "split_factorq";
  std::string packed = pickled("packed.pkl");
  packed[packed.find(factor) + factor.size() + 2] = 65;
  EXPECT_THAT(refusal(packed), testing::HasSubstr("over 64 parts"));
}

}  // namespace
}  // namespace reloom
