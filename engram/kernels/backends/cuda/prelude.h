// What the generated source takes from TileLang's and CUDA's headers, so that NVRTC needs neither.
#pragma once

using int64_t = long long;
using uint64_t = unsigned long long;

struct bfloat16_t {
  unsigned short bits;
  bfloat16_t() = default;
  __device__ explicit bfloat16_t(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

struct half_t {
  unsigned short bits;
  half_t() = default;
  __device__ explicit half_t(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

// Pairs, with the first number in the low half.
struct __nv_bfloat162 { unsigned word; };
struct half2 { unsigned word; };

__device__ inline __nv_bfloat162 __float22bfloat162_rn(float2 wide) {
  __nv_bfloat162 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair.word) : "f"(wide.x), "f"(wide.y));
  return pair;
}

__device__ inline half2 __float22half2_rn(float2 wide) {
  half2 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair.word) : "f"(wide.x), "f"(wide.y));
  return pair;
}

// Both widenings are written as instructions. The compiler then keeps a pair in one register until it is used.
__device__ inline float2 __half22float2(half2 pair) {
  float2 wide;
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low; }" : "=f"(wide.x) : "r"(pair.word));
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, high; }" : "=f"(wide.y) : "r"(pair.word));
  return wide;
}

namespace tl {

__device__ inline float2 __tl_cvt_bf16x2_to_f32x2(__nv_bfloat162 pair) {
  float2 wide;
  asm("shl.b32 %0, %1, 16;" : "=f"(wide.x) : "r"(pair.word));
  asm("and.b32 %0, %1, 0xffff0000;" : "=f"(wide.y) : "r"(pair.word));
  return wide;
}

__device__ inline float fast_rcp(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace tl

extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);
#define __assert_fail(message, file, line, function) __assertfail(message, file, line, function, sizeof(char))

#include "portable.h"
