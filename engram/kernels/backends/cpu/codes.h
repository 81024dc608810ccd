// The codes of eight and four bits that quantised rows are made of.
#pragma once
#include "access.h"

// One code's value. From memory, a load also broadcasts it.
INLINE float e4m3_value(uint8_t code) {
  struct Values {
    float of[256] = {};
    constexpr Values() {
      for (int i = 0; i < 128; ++i) {
        of[i] = i == 127 ? __builtin_nanf("") : (i < 8 ? i : (8 + i % 8) << (i / 8 - 1)) / 512.f;
        of[128 + i] = -of[i];
      }
    }
  };
  static constexpr Values values;
  return values.of[code];
}

// The values of up to 16 codes.
template <class Code> INLINE float16 load_codes(const uint8_t* from, int64_t count) { return load<float, Code>(from, count); }

template <> INLINE float16 load_codes<int8_t>(const uint8_t* from, int64_t count) {
  const Lanes<uint8_t> codes = read(from, count);
  float16 result;
#if defined(HAS_AVX512)
  result.part[0] = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(__m128i(codes.part[0])));
#elif defined(ENGRAM_AVX2)
  const uint8_t* bytes = __builtin_constant_p(count) ? from : (const uint8_t*)&codes;  // from memory, it needs no shift
  UNROLLED for (int i = 0; i < result.PARTS; ++i)
    result.part[i] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)(bytes + 8 * i))));
#else
  UNROLLED for (int lane = 0; lane < LANES; ++lane) result.set(lane, int8_t(codes[lane]));
#endif
  return result;
}

// Always 16, from eight bytes, the first of each two in the low half.
struct e2m1 {};
template <> INLINE float16 load_codes<e2m1>(const uint8_t* from, int64_t) {
  float16 result;
#if defined(HAS_AVX512)
  const __m512i bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64((const __m128i*)from));
  const __m512 values = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
  result.part[0] = _mm512_permutexvar_ps(bytes | _mm512_slli_epi64(bytes, 28), values);  // reads four bits a lane
#else
  uint32_t words[2];
  memcpy(words, from, sizeof words);
  UNROLLED for (int i = 0; i < result.PARTS; ++i) {
    const int first = i * result.PART_LANES;
    Words::Part shifts;
    UNROLLED for (int lane = 0; lane < result.PART_LANES; ++lane) shifts[lane] = (first + lane) % 8 * 4;
    const auto codes = words[first / 8] >> shifts;
#if defined(ENGRAM_AVX2)
    const auto sizes = Words::Part(_mm256_permutevar8x32_ps(__m256{0, .5, 1, 1.5, 2, 3, 4, 6}, __m256i(codes)));
#else
    const auto sizes = (codes & 6) != 0 ? ((codes & 7) << 22) + (126 << 23) : -(codes & 1) & 126 << 23;
#endif
    result.part[i] = float16::Part(sizes | (codes & 8) << 28);
  }
#endif
  return result;
}

// Arithmetic takes longer than reading the same row in bf16 would. Two shuffles instead find 32 bf16 results in a
// palette: what the codes 0 to 15 give at one scale. That is all of E2M1. Any other E4M3 code is one of those with a
// larger exponent or a sign.
#if defined(HAS_AVX512) || defined(ENGRAM_AVX2)

typedef uint8_t Bytes __attribute__((vector_size(32), aligned(1), may_alias));
typedef uint16_t Pairs __attribute__((vector_size(32)));

// A palette is the 16 results' low bytes, then their high bytes. The first is zero's, or 1 if the palette is of no use.
template <class Code> INLINE void mix_palette(uint8_t* palettes, int index, float scale, float factor) {
  static constexpr uint8_t singles[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  static constexpr uint8_t pairs[] = {0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe};
  const float16 values = load_codes<Code>(__is_same(Code, e2m1) ? pairs : singles, LANES);
  const Halves results = narrow(values * float16(scale) * float16(factor), bf16{});
  const __m256i apart = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  ((Bytes*)palettes)[index] = Bytes(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(results.part[0]), apart), 0xd8));
  const float size = __builtin_fabsf(scale * factor);
  if (!(size > 0x1p-116f && size < 0x1p118f)) palettes[32 * index] = 1;  // an exponent could leave the normal range
}

// Returns how many of the row's values it has written. With a `BLOCK` above 0, each scale names its palette.
template <class Code, int BLOCK, class Scale>
INLINE int64_t paint(uint16_t* to, const uint8_t* from, const Scale* scales, const uint8_t* palettes, int64_t width) {
  int64_t done = 0;
  for (; done + 32 <= width; done += 32) {
    const uint8_t *first = palettes, *second = palettes;  // for 16 values each
    if constexpr (BLOCK > 0) first += 32 * scales[uint64_t(done) / BLOCK], second += 32 * scales[uint64_t(done + 16) / BLOCK];
    if (first[0] | second[0]) break;
    const auto shuffle = [&](int half, Bytes index) {
      const __m128i *a = (const __m128i*)first + half, *b = (const __m128i*)second + half;
      const __m256i palette = BLOCK == 16 ? _mm256_loadu2_m128i(b, a) : _mm256_broadcastsi128_si256(_mm_loadu_si128(a));
      return Bytes(_mm256_shuffle_epi8(palette, __m256i(index)));
    };
    Bytes index, sign = {}, raise = {};
    if constexpr (__is_same(Code, e2m1)) {
      const Pairs pairs = Pairs(_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i*)(from + uint64_t(done) / 2))));
      index = Bytes(pairs | pairs << 4) & 15;
    } else {
      const Bytes codes = *(const Bytes*)(from + done), size = codes & 127;
      if (_mm256_movemask_epi8(__m256i(size == 127))) break;  // NaN
      index = Bytes(_mm256_min_epu8(__m256i(size), __m256i((size & 7) | 8)));
      sign = codes ^ size, raise = size - index;
    }
    const __m256i low = __m256i(shuffle(0, index)), high = __m256i(shuffle(1, index) ^ sign), zero = {};
    Pairs early = Pairs(_mm256_unpacklo_epi8(low, high)), late = Pairs(_mm256_unpackhi_epi8(low, high));
    if constexpr (!__is_same(Code, e2m1)) {
      early += Pairs(_mm256_unpacklo_epi8(__m256i(raise), zero)) << 4;
      late += Pairs(_mm256_unpackhi_epi8(__m256i(raise), zero)) << 4;
    }
    ((Bytes*)(to + done))[0] = Bytes(_mm256_permute2x128_si256(__m256i(early), __m256i(late), 0x20));
    ((Bytes*)(to + done))[1] = Bytes(_mm256_permute2x128_si256(__m256i(early), __m256i(late), 0x31));
  }
  return done;
}

#else

template <class Code> INLINE void mix_palette(uint8_t*, int, float, float) {}
template <class Code, int BLOCK> INLINE int64_t paint(uint16_t*, const uint8_t*, const void*, const uint8_t*, int64_t) { return 0; }

#endif
