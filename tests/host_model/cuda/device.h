// What the generated source uses of CUDA, and of the PTX in `prelude.h`. Anything else fails to compile.
#pragma once
#include <stdint.h>

#include "accesses.h"
#include "errors.h"
#include "half_floats.h"
#include "shared_memory.h"
#include "threads.h"

#define __global__
#define __device__
#define __launch_bounds__(...)
#define threadIdx (model::cuda::Index{unsigned(model::cuda::thread_index())})
#define blockIdx (model::cuda::Index{unsigned(model::cuda::block_index())})

// For the model's own code, whose accesses are not the kernel's.
#define UNCHECKED __attribute__((no_sanitize("thread"))) inline

namespace model::cuda {

struct Index {
  unsigned x;
};

template <size_t... positions>
struct Positions {};

// Reads the arguments as the driver does: each by the type that the kernel declares.
template <class... Parameters, size_t... positions>
UNCHECKED void call(void (*kernel)(Parameters...), void** arguments, Positions<positions...>) {
  kernel(*static_cast<Parameters*>(arguments[positions])...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  call(kernel, arguments, Positions<__integer_pack(sizeof...(Parameters))...>{});
}

}  // namespace model::cuda

using uint = unsigned;
using bfloat16_t = model::BFloat16;
using half_t = model::Float16;

// The generated source moves these whole. The model checks each access against its size, not against `alignas`.
struct uint1 { uint x; };
struct uint2 { uint x, y; };
struct uint4 { uint x, y, z, w; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct half2 { half_t x, y; };
struct __nv_bfloat162 { bfloat16_t x, y; };

UNCHECKED float2 __half22float2(half2 pair) { return {pair.x, pair.y}; }
UNCHECKED half2 __float22half2_rn(float2 pair) { return {pair.x, pair.y}; }
UNCHECKED __nv_bfloat162 __float22bfloat162_rn(float2 pair) { return {pair.x, pair.y}; }

extern "C" {
float fmaf(float, float, float) noexcept;
float sqrtf(float) noexcept;
float expf(float) noexcept;
}

template <class Integer>
Integer min(Integer a, Integer b) { return a < b ? a : b; }
template <class Integer>
Integer max(Integer a, Integer b) { return a < b ? b : a; }

inline void __syncthreads() { model::cuda::barrier(0, model::cuda::block_size()); }

inline float __shfl_xor_sync(uint mask, float value, int distance, int width) {
  if (mask != ~0u || width != model::cuda::kWarp) model::fail("only shuffles of a whole warp are modelled");
  return model::cuda::shuffle(value, (threadIdx.x ^ distance) % model::cuda::kWarp);
}

inline uint __shfl_up_sync(uint mask, uint value, int distance) {
  if (mask != ~0u) model::fail("only shuffles of a whole warp are modelled");
  int lane = threadIdx.x % model::cuda::kWarp, source = lane < distance ? lane : lane - distance;
  return model::bit_cast<uint>(model::cuda::shuffle(model::bit_cast<float>(value), source));
}

inline uint __funnelshift_r(uint low, uint high, uint bits) { return (uint64_t(high) << 32 | low) >> bits % 32; }

namespace tl {

UNCHECKED float2 __tl_cvt_bf16x2_to_f32x2(__nv_bfloat162 pair) { return {pair.x, pair.y}; }

// `rcp.approx.ftz`: exact here, but subnormal results are flushed as on the device.
inline float fast_rcp(float x) { return __builtin_fabsf(x) > 0x1p126f ? 0 : 1 / x; }

}  // namespace tl

// What `vectors.h` leaves to the device. A warp acts as one here: its lanes pass bytes to each other by shuffles.
#define ENGRAM_INLINE inline

// The bytes that the kernel says it doesn't use come back as NaN.
template <class Chunk>
UNCHECKED Chunk read_part(const Chunk* chunk, int begin, int end) {
  model::cuda::check_warp_load(chunk, sizeof(Chunk), begin, end);
  Chunk result;
  for (int i = 0; i < sizeof(Chunk); ++i) ((char*)&result)[i] = i >= begin && i < end ? ((const char*)chunk)[i] : -1;
  return result;
}

template <class T>
UNCHECKED void write_for_warp(T* to, T value) {
  model::cuda::check_warp_store(to, sizeof(T));
  *to = value;
}

template <class Chunk>
void write_whole(Chunk* to, Chunk value) { *to = value; }

inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }

#define __assert_fail(message, file, line, function) model::fail("device-side assert: %s", message)

extern "C" {
float log1pf(float) noexcept;
float expm1f(float) noexcept;
float fabsf(float) noexcept;
float copysignf(float, float) noexcept;
}

inline uint __float_as_uint(float value) { return model::bit_cast<uint>(value); }
inline float __uint_as_float(uint bits) { return model::bit_cast<float>(bits); }
