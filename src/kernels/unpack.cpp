#include "kernels/unpack.h"

#include <algorithm>
#include <cstring>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/unpack.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

bool from_grouped(const GroupedRow& row, std::byte* out) {
  return scalar::decode_grouped(row, 0, row.count, out);
}

void from_nibbles(const NibbleRun& run, std::byte* out) {
  scalar::decode_nibbles(run, 0, run.count, out);
}

#else

namespace hn = hwy::HWY_NAMESPACE;
using std::int32_t;
using std::int64_t;
using std::uint8_t;

// Eight codes of any width are whole bytes, and those of up to 4 bits fit a lane.
constexpr int64_t kOctet = 8;
constexpr hn::CappedTag<int32_t, kOctet> kInts;
constexpr hn::Rebind<float, decltype(kInts)> kReals;
constexpr hn::Repartition<uint8_t, decltype(kInts)> kRaw;
constexpr int64_t kIntLanes = hn::MaxLanes(kInts);
using Ints = hn::Vec<decltype(kInts)>;
using Reals = hn::Vec<decltype(kReals)>;

// In place of a number of bits: each value has a word to itself.
constexpr int kOwnWord = 32;

HWY_INLINE Ints load_ints(const std::byte* from) {
  return hn::BitCast(kInts, hn::LoadU(kRaw, reinterpret_cast<const uint8_t*>(from)));
}

HWY_INLINE void store_reals(Reals values, std::byte* to) {
  hn::StoreU(hn::BitCast(kRaw, values), kRaw, reinterpret_cast<uint8_t*>(to));
}

template <size_t kBytes>
HWY_INLINE int32_t load_word(const std::byte* from) {
  if constexpr (kBytes == 3) return load_word<2>(from) | load_word<1>(from + 2) << 16;
  int32_t word = 0;
  std::memcpy(&word, from, kBytes);
  return word;
}

// The codes from `lane` on, of the octet that starts with value `at`.
template <int kBits>
HWY_INLINE Reals codes_at(const GroupedRow& row, int64_t at, int32_t lane) {
  const std::byte* octet = row.codes + (at >> 3) * kBits;
  if constexpr (kBits == kOwnWord) {
    const Ints words = hn::ShiftRightSame(load_ints(octet + int64_t{lane} * 4), row.shift);
    return hn::ConvertTo(kReals, words & hn::Set(kInts, (1 << row.bits) - 1));
  } else if constexpr (kBits == 8) {
    constexpr hn::Rebind<uint8_t, decltype(kInts)> kCodes;
    const auto bytes = hn::LoadU(kCodes, reinterpret_cast<const uint8_t*>(octet + lane));
    return hn::ConvertTo(kReals, hn::PromoteTo(kInts, bytes));
  } else {
    const Ints shifts = hn::Iota(kInts, lane) * hn::Set(kInts, kBits);
    const Ints words = hn::Set(kInts, load_word<kBits>(octet)) >> shifts;
    return hn::ConvertTo(kReals, words & hn::Set(kInts, (1 << kBits) - 1));
  }
}

// Whole octets of one group.
template <int kBits>
HWY_INLINE void decode_group(const GroupedRow& row, int64_t group, int64_t begin, int64_t end,
                             std::byte* out) {
  const Reals scale = hn::Set(kReals, row.scales[group]);
  const Reals zero = hn::Set(kReals, row.zeros[group]);
  HWY_UNROLL(4)
  for (int64_t at = begin; at < end; at += kOctet) {
    for (int32_t lane = 0; lane < kOctet; lane += kIntLanes) {
      store_reals((codes_at<kBits>(row, at, lane) - zero) * scale, out + (at + lane) * 4);
    }
  }
}

// Most matrices have their groups in order, and need no gathers.
template <int kBits>
HWY_INLINE bool decode_indexed(const GroupedRow& row, std::byte* out) {
  constexpr int64_t kRun = 4 * kOctet;
  const int64_t whole = row.count - row.count % kRun;
  const Ints limit = hn::Set(kInts, static_cast<int32_t>(std::min<int64_t>(row.groups, INT32_MAX)));
  for (int64_t begin = 0; begin < whole; begin += kRun) {
    const int32_t first = load_word<4>(row.indices + begin * 4);
    Ints differences = hn::Zero(kInts);
    HWY_UNROLL(4)
    for (int64_t at = 0; at < kRun; at += kIntLanes) {
      differences =
          differences | (load_ints(row.indices + (begin + at) * 4) ^ hn::Set(kInts, first));
    }
    if (first < 0 || first >= row.groups) return false;
    if (hn::AllTrue(kInts, differences == hn::Zero(kInts))) {
      decode_group<kBits>(row, first, begin, begin + kRun, out);
      continue;
    }
    for (int64_t at = begin; at < begin + kRun; at += kOctet) {
      for (int32_t lane = 0; lane < kOctet; lane += kIntLanes) {
        const Ints index = load_ints(row.indices + (at + lane) * 4);
        if (!hn::AllTrue(kInts, hn::AndNot(index < hn::Zero(kInts), index < limit))) return false;
        const Reals steps =
            codes_at<kBits>(row, at, lane) - hn::GatherIndex(kReals, row.zeros, index);
        store_reals(steps * hn::GatherIndex(kReals, row.scales, index), out + (at + lane) * 4);
      }
    }
  }
  return scalar::decode_grouped(row, whole, row.count, out);
}

template <int kBits>
bool decode_row(const GroupedRow& given, std::byte* out) {
  const GroupedRow row = given;  // Or each store might change it.
  if (row.indices != nullptr) return decode_indexed<kBits>(row, out);
  const bool on_octets = row.width % kOctet == 0 && row.lead % kOctet == 0;
  const int64_t whole = on_octets ? row.count - row.count % kOctet : 0;
  for (int64_t at = 0, group = row.lead / row.width; at < whole; ++group) {
    const int64_t end = std::min((group + 1) * row.width - row.lead, whole);
    decode_group<kBits>(row, group, at, end, out);
    at = end;
  }
  return scalar::decode_grouped(given, whole, row.count, out);
}

bool from_grouped(const GroupedRow& row, std::byte* out) {
  if (row.shift != GroupedRow::kStream) return decode_row<kOwnWord>(row, out);
  if (row.bits == 2) return decode_row<2>(row, out);
  if (row.bits == 3) return decode_row<3>(row, out);
  return row.bits == 4 ? decode_row<4>(row, out) : decode_row<8>(row, out);
}

// An octet of nibbles in a word. `low` and `high` are the table's halves, if a vector holds one.
HWY_INLINE Reals look_up(int32_t word, int32_t lane, const float* table, Reals low, Reals high) {
  const Ints places = hn::Iota(kInts, lane) ^ hn::Set(kInts, 1);
  const Ints codes = hn::Set(kInts, word) >> hn::ShiftLeft<2>(places);
  if constexpr (kIntLanes == kOctet) {
    const auto within = hn::IndicesFromVec(kReals, codes & hn::Set(kInts, 7));
    return hn::IfNegativeThenElse(hn::BitCast(kReals, hn::ShiftLeft<28>(codes)),
                                  hn::TableLookupLanes(high, within),
                                  hn::TableLookupLanes(low, within));
  } else {
    return hn::GatherIndex(kReals, table, codes & hn::Set(kInts, 15));
  }
}

void from_nibbles(const NibbleRun& given, std::byte* out) {
  const NibbleRun run = given;
  const Reals low = hn::LoadU(kReals, run.table);
  const Reals high = hn::LoadU(kReals, run.table + kOctet);
  for (int64_t at = 0, block = run.lead / run.width; at < run.count; ++block) {
    const int64_t end = std::min((block + 1) * run.width - run.lead, run.count);
    if (((run.first + at) & 1) != 0) {
      scalar::decode_nibbles(given, at, at + 1, out);
      ++at;
    }
    const Reals scale = hn::Set(kReals, run.scales[block]);
    for (const std::byte* from = run.codes + ((run.first + at) >> 1); at + kOctet <= end;
         at += kOctet, from += 4) {
      for (int32_t lane = 0; lane < kOctet; lane += kIntLanes) {
        store_reals(look_up(load_word<4>(from), lane, run.table, low, high) * scale,
                    out + (at + lane) * 4);
      }
    }
    if (at < end) scalar::decode_nibbles(given, at, end, out);
    at = end;
  }
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(from_grouped);
HWY_EXPORT(from_nibbles);

bool decode_grouped(const GroupedRow& row, std::byte* out) {
  return HWY_DYNAMIC_DISPATCH(from_grouped)(row, out);
}

void decode_nibbles(const NibbleRun& run, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(from_nibbles)(run, out);
}

}  // namespace reloom
#endif
