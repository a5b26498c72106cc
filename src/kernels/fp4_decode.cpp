#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "kernels/fp4.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/fp4_decode.cpp"
#include <hwy/foreach_target.h>
// Must follow foreach_target.h.
#include <hwy/highway.h>

#include "kernels/fp4-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reloom::HWY_NAMESPACE {
namespace {

#if RELOOM_SCALAR_TARGET

void from_nvfp4(const std::byte* codes, std::span<const std::byte> bytes, const Fp4Scales& scales,
                std::byte* out) {
  scalar::decode_nvfp4(codes, bytes, scales, out);
}

#else

// Two blocks. A code's value fills two bytes of an f32, which are looked up and zipped with zeros.
HWY_INLINE void decode_pair(const std::byte* codes, const float* factors, std::byte* out) {
  constexpr hn::CappedTag<uint8_t, 32> kSome;
  constexpr hn::Repartition<std::uint16_t, decltype(kSome)> kPairs;
  constexpr hn::Repartition<float, decltype(kSome)> kValues;
  constexpr size_t kCount = hn::MaxLanes(kSome);
  alignas(16) static constexpr std::array<uint8_t, 16> kLow = {
      0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0, 0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0};
  alignas(16) static constexpr std::array<uint8_t, 16> kHigh = {
      0, 0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40, 0x80, 0xBF, 0xBF, 0xBF, 0xC0, 0xC0, 0xC0, 0xC0};
  // Gives each byte of codes a 16-bit lane. Zipping stays within 128 bits, so the halves of a
  // 256-bit vector take two bytes each in turn.
  alignas(32) static constexpr std::array<uint8_t, 32> kSpread = [] {
    std::array<uint8_t, 32> spread{};
    for (size_t lane = 0; lane < 16; ++lane) {
      const size_t byte = kCount == 16 ? lane : lane % 8 / 2 * 4 + lane / 8 * 2 + lane % 2;
      spread[2 * lane] = static_cast<uint8_t>(byte);
      spread[2 * lane + 1] = 0x80;
    }
    return spread;
  }();
  const auto packed = hn::LoadDup128(kSome, reinterpret_cast<const uint8_t*>(codes));
  const std::array both = {hn::Set(kValues, factors[0]), hn::Set(kValues, factors[1])};
  const auto store = [&](hn::Vec<decltype(kPairs)> bits, size_t first) HWY_ATTR {
    const auto values = hn::BitCast(kValues, bits) * both[first / kNvfp4Block];
    hn::StoreU(hn::BitCast(kSome, values), kSome, reinterpret_cast<uint8_t*>(out + first * 4));
  };
  const auto widen = [&](hn::Vec<decltype(kSome)> halves, size_t first) HWY_ATTR {
    const auto zero = hn::Zero(kPairs);
    store(hn::InterleaveLower(kPairs, zero, hn::BitCast(kPairs, halves)), first);
    store(hn::InterleaveUpper(kPairs, zero, hn::BitCast(kPairs, halves)), first + kCount / 4);
  };
  HWY_UNROLL(2)
  for (size_t first = 0; first < 32; first += kCount) {
    const auto pairs =
        hn::BitCast(kPairs, hn::TableLookupBytesOr0(packed, hn::Load(kSome, &kSpread[first])));
    const auto code = hn::BitCast(kSome, pairs | hn::ShiftLeft<4>(pairs)) & hn::Set(kSome, 15);
    const auto low = hn::TableLookupBytes(hn::LoadDup128(kSome, kLow.data()), code);
    const auto high = hn::TableLookupBytes(hn::LoadDup128(kSome, kHigh.data()), code);
    widen(hn::InterleaveLower(kSome, low, high), first);
    widen(hn::InterleaveUpper(kSome, low, high), first + kCount / 2);
  }
}

// Of whole groups.
HWY_NOINLINE void decode_groups(const std::byte* codes, std::span<const std::byte> bytes,
                                Fp4Scales scales, std::byte* out) {
  std::array<float, kMostGroups * kLanes> factors;
  for (size_t block = 0; block < bytes.size(); block += kLanes) {
    hn::StoreU(factors_of<kNvfp4Block>(load_bytes(&bytes[block]), scales), kFloats,
               &factors[block]);
  }
  for (size_t block = 0; block < bytes.size(); block += 2) {
    decode_pair(codes + block * kNvfp4Block / 2, &factors[block], out + block * kNvfp4Block * 4);
  }
}

void from_nvfp4(const std::byte* codes, std::span<const std::byte> bytes, const Fp4Scales& scales,
                std::byte* out) {
  while (const size_t whole = std::min<size_t>(bytes.size() / kLanes, kMostGroups) * kLanes) {
    decode_groups(codes, bytes.first(whole), scales, out);
    codes += whole * kNvfp4Block / 2;
    bytes = bytes.subspan(whole);
    out += whole * kNvfp4Block * 4;
  }
  if (bytes.empty()) return;
  std::array<std::byte, kLanes * kNvfp4Block / 2> few_codes{};
  std::array<std::byte, kLanes> few_bytes{};
  std::array<std::byte, kLanes * kNvfp4Block * 4> values;
  std::memcpy(few_codes.data(), codes, bytes.size() * kNvfp4Block / 2);
  std::memcpy(few_bytes.data(), bytes.data(), bytes.size());
  decode_groups(few_codes.data(), few_bytes, scales, values.data());
  std::memcpy(out, values.data(), bytes.size() * kNvfp4Block * 4);
}

#endif

}  // namespace
}  // namespace reloom::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace reloom {

HWY_EXPORT(from_nvfp4);

void decode_nvfp4(const std::byte* codes, std::span<const std::byte> bytes, const Fp4Scales& scales,
                  std::byte* out) {
  HWY_DYNAMIC_DISPATCH(from_nvfp4)(codes, bytes, scales, out);
}

}  // namespace reloom
#endif
