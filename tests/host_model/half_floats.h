// The 16-bit floats. Conversion rounds to nearest even and keeps subnormals, infinities and NaN.
#pragma once
#include <stdint.h>

namespace model {

template <class To, class From>
inline To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  BFloat16(float value) {
    uint32_t wide = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  Float16(float value) : bits(bit_cast<uint16_t>(_Float16(value))) {}
  operator float() const { return bit_cast<_Float16>(bits); }
};

}  // namespace model
