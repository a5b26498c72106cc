#pragma once

#include <cstdint>

namespace reloom::zip {

constexpr std::uint32_t kLocalSignature = 0x04034b50;
constexpr std::uint32_t kDescriptorSignature = 0x08074b50;
constexpr std::uint32_t kCentralSignature = 0x02014b50;
constexpr std::uint32_t kEnd64Signature = 0x06064b50;
constexpr std::uint32_t kLocatorSignature = 0x07064b50;
constexpr std::uint32_t kEndSignature = 0x06054b50;

// Without names and extra fields.
constexpr std::int64_t kLocalSize = 30;
constexpr std::int64_t kCentralSize = 46;
constexpr std::int64_t kEnd64Size = 56;
constexpr std::int64_t kLocatorSize = 20;
constexpr std::int64_t kEndSize = 22;

// In a 32-bit field, this says that the value is in a ZIP64 field.
constexpr std::int64_t kSeeZip64 = 0xffffffff;
constexpr std::uint16_t kZip64Field = 1;

constexpr std::uint16_t kEncryptedFlag = 1;
constexpr std::uint16_t kDescriptorFlag = 8;

}  // namespace reloom::zip
