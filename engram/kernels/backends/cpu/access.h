// Loads and stores of up to 16 lanes. A load fills the lanes past `count` with zeros; neither touches memory there.
#pragma once
#include "convert.h"

template <class T> INLINE T* at(T* start, int64_t offset) { return start + offset; }

template <class T> INLINE Lanes<T> read(const T* from, int64_t count) {
  using Part = typename Lanes<T>::Part;
  Lanes<T> a;
  if (__builtin_constant_p(count) && count == LANES) {
    UNROLLED for (int i = 0; i < a.PARTS; ++i) {
      Part part;
      memcpy(&part, from + i * a.PART_LANES, sizeof part);
      a.part[i] = part;
    }
    return a;
  }
#if defined(HAS_AVX512)
  if constexpr (sizeof(T) == 2) return a.part[0] = Part(_mm256_maskz_loadu_epi16((1 << count) - 1, from)), a;
  if constexpr (sizeof(T) == 4) return a.part[0] = Part(_mm512_maskz_loadu_epi32((1 << count) - 1, from)), a;
#endif
  T padded[LANES] = {};
  memcpy(padded, from, count * sizeof(T));
  memcpy(&a, padded, sizeof a);
  return a;
}

// A streaming store spares memory the read of a line that is about to be overwritten. Not with AVX2: on a Zen 3 it
// gains nothing on fresh pages, and at some addresses it doubles the time of a sweep with two outputs.
template <class Part> INLINE void write_part(void* to, Part part, [[maybe_unused]] bool streaming) {
#if defined(HAS_AVX512)
  if constexpr (sizeof part == 64)
    if (streaming && uintptr_t(to) % 64 == 0) return _mm512_stream_si512((__m512i*)to, __m512i(part));
  if constexpr (sizeof part == 32)
    if (streaming && uintptr_t(to) % 32 == 0) return _mm256_stream_si256((__m256i*)to, __m256i(part));
#endif
  memcpy(to, &part, sizeof part);
}

template <class T> INLINE void write(T* to, Lanes<T> a, int64_t count, bool streaming) {
  if (__builtin_constant_p(count) && count == LANES) {
    UNROLLED for (int i = 0; i < a.PARTS; ++i) write_part(to + i * a.PART_LANES, a.part[i], streaming);
    return;
  }
#if defined(HAS_AVX512)
  if constexpr (sizeof(T) == 2) return _mm256_mask_storeu_epi16(to, (1 << count) - 1, __m256i(a.part[0]));
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_epi32(to, (1 << count) - 1, __m512i(a.part[0]));
#endif
  T padded[LANES];
  memcpy(padded, &a, sizeof a);
  memcpy(to, padded, count * sizeof(T));
}

// Streaming stores are weakly ordered: a worker ends with this.
INLINE void finish_stores() {
#if defined(HAS_AVX512)
  _mm_sfence();
#endif
}

template <class Real, class Format, class Stored> INLINE Lanes<Real> load(const Stored* from, int64_t count) {
#if defined(ENGRAM_AVX2)
  if constexpr (sizeof(Stored) == 2)
    if (__builtin_constant_p(count) && count == LANES) return Convert<Real, float>::apply(widen(from, Format{}));
#endif
  return decode<Real, Format>(read(from, count));
}

template <class Format, class Stored, class Real>
INLINE void store(Stored* to, Lanes<Real> a, int64_t count, bool streaming) {
  write(to, encode<Stored, Format>(a), count, streaming);
}

// Into L2: a token's rows don't fit in L1.
template <class Stored> INLINE void prefetch(const Stored* address) { __builtin_prefetch(address, 0, 2); }
