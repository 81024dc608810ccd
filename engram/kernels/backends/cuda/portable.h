// The part of `prelude.h` that has no PTX, which the tests' host model therefore runs too.
#pragma once

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;

namespace tl {

__device__ inline float warp_reduce_sum(float value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance, 32);
  return value;
}

}  // namespace tl
