// Exact integer dot products of weight codes with 8-bit activations: the one place where
// instruction sets differ in more than spelling.
//
// Each of the 16 lanes of a `quad` holds four unsigned codes of one output column. `add` multiplies
// them by the same four activations. `kBits` bounds the codes, and `step` counts a sum's quads.
#pragma once

#include "simd.h"

namespace greenroom::ISA {

template <class T>
INLINE void store_as(T* to, Ints values) {
  store(to, lanewise([](auto r) { return __builtin_convertvector(r, Register<T>); }, values));
}

#if defined(GREENROOM_AVX512)

template <int kBits>
struct Dot {
  using Input = int8_t;
  __m512i sum;

  static INLINE void store_inputs(Input* to, Ints values) { store_as(to, values); }
  static INLINE Ints prepare(Ints quad) { return quad; }
  INLINE void start(int32_t value) { sum = _mm512_set1_epi32(value); }
  INLINE void add(Ints quad, const Input* four, int /*step*/) {
    // With the intrinsic, GCC copies the accumulator before every use.
    asm("vpdpbusd %2, %1, %0"
        : "+v"(sum)
        : "v"(quad.part[0]), "v"(_mm512_set1_epi32(read<int32_t>(four))));
  }
  INLINE Floats total() const { return to_floats({{IntRegister(sum)}}); }
};

#elif defined(GREENROOM_AVX2)

// Stops the compiler from reordering a chain of integer sums, which spills every product.
template <class R>
INLINE void pin(R& value) {
  asm("" : "+x"(value));
}

INLINE __m256i pack_to_shorts(Ints values) {
  const __m256i mixed = _mm256_packs_epi32(__m256i(values.part[0]), __m256i(values.part[1]));
  return _mm256_permute4x64_epi64(mixed, 0b11'01'10'00);
}

// Narrow codes: byte products gather in 16-bit sums for as many steps as cannot overflow.
template <int kBits>
struct Dot {
  using Input = int8_t;
  static constexpr int kStepsInShorts = 128 >> kBits;
  Ints sum;
  __m256i shorts[kParts];

  static INLINE void store_inputs(Input* to, Ints values) {
    const __m256i s = pack_to_shorts(values);
    const __m128i b = _mm_packs_epi16(_mm256_castsi256_si128(s), _mm256_extracti128_si256(s, 1));
    std::memcpy(to, &b, sizeof b);
  }
  static INLINE Ints prepare(Ints quad) { return quad; }
  INLINE void start(int32_t value) { sum = splat(value); }
  INLINE void add(Ints quad, const Input* four, int step) {
    const __m256i inputs = _mm256_set1_epi32(read<int32_t>(four));
    UNROLL for (int i = 0; i < kParts; ++i) {
      const __m256i pairs = _mm256_maddubs_epi16(__m256i(quad.part[i]), inputs);
      if (step > 0 && step % kStepsInShorts == 0) sum.part[i] += widened(i);
      shorts[i] = step % kStepsInShorts == 0 ? pairs : _mm256_add_epi16(shorts[i], pairs);
      pin(shorts[i]);
    }
  }
  INLINE IntRegister widened(int i) const {
    return IntRegister(_mm256_madd_epi16(shorts[i], _mm256_set1_epi16(1)));
  }
  INLINE Floats total() const { return to_floats(sum + Ints{{widened(0), widened(1)}}); }
};

// Byte products of 8-bit codes would saturate, so both sides are widened to 16 bits. The even
// codes of a quad meet the first two inputs, so inputs are stored in the order 0, 2, 1, 3.
template <>
struct Dot<8> {
  using Input = int16_t;
  struct Split {
    __m256i even[kParts], odd[kParts];
  };
  Ints sum;

  static INLINE void store_inputs(Input* to, Ints values) {
    constexpr int kOrder = 0b11'01'10'00;
    const __m256i s =
        _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(pack_to_shorts(values), kOrder), kOrder);
    std::memcpy(to, &s, sizeof s);
  }
  static INLINE Split prepare(Ints quad) {
    Split codes;
    UNROLL for (int i = 0; i < kParts; ++i) {
      codes.even[i] = __m256i(quad.part[i] & 0x00ff00ff);
      codes.odd[i] = _mm256_srli_epi16(__m256i(quad.part[i]), 8);
    }
    return codes;
  }
  INLINE void start(int32_t value) { sum = splat(value); }
  INLINE void add(const Split& codes, const Input* four, int /*step*/) {
    add_pair(codes.even, four);
    add_pair(codes.odd, four + 2);
  }
  INLINE void add_pair(const __m256i* codes, const Input* two) {
    const __m256i inputs = _mm256_set1_epi32(read<int32_t>(two));
    UNROLL for (int i = 0; i < kParts; ++i) {
      sum.part[i] += IntRegister(_mm256_madd_epi16(codes[i], inputs));
      pin(sum.part[i]);
    }
  }
  INLINE Floats total() const { return to_floats(sum); }
};

#elif defined(GREENROOM_NEON)

// Arm multiplies signed bytes by signed bytes, and narrow codes are the same read either way.
template <int kBits>
struct Dot {
  using Input = int8_t;
  Ints sum;

  static INLINE void store_inputs(Input* to, Ints values) { store_as(to, values); }
  static INLINE Ints prepare(Ints quad) { return quad; }
  INLINE void start(int32_t value) { sum = splat(value); }
  INLINE void add(Ints quad, const Input* four, int /*step*/) {
    const int8x16_t inputs = vreinterpretq_s8_s32(vdupq_n_s32(read<int32_t>(four)));
    UNROLL for (int i = 0; i < kParts; ++i) {
      sum.part[i] = vdotq_s32(sum.part[i], vreinterpretq_s8_s32(quad.part[i]), inputs);
    }
  }
  INLINE Floats total() const { return to_floats(sum); }
};

// An 8-bit code fits a signed byte once 128 is taken from it. Every column then lacks the same
// 128 times the inputs' sum, which is stored with them and added back in a scalar register.
template <>
struct Dot<8> {
  struct Four {
    int8_t inputs[4];
    int32_t shortfall;
  };
  struct Input {
    uint8_t quarter[sizeof(Four) / 4];
  };
  Dot<7> lowered;
  int32_t common;

  static INLINE void store_inputs(Input* to, Ints values) {
    UNROLL for (int i = 0; i < kParts; ++i) {
      Four four{{}, 128 * vaddvq_s32(values.part[i])};
      UNROLL for (int k = 0; k < 4; ++k) four.inputs[k] = int8_t(values.part[i][k]);
      std::memcpy(to + 4 * i, &four, sizeof four);
    }
  }
  static INLINE Ints prepare(Ints quad) {
    return lanewise([](auto r) { return r ^ int32_t(0x80808080); }, quad);
  }
  INLINE void start(int32_t value) {
    lowered.start(0);
    common = value;
  }
  INLINE void add(Ints quad, const Input* four, int step) {
    lowered.add(quad, reinterpret_cast<const int8_t*>(four), step);
    common += read<Four>(four).shortfall;
  }
  INLINE Floats total() const { return to_floats(lowered.sum + splat(common)); }
};

#else

// Floats hold these sums exactly (they stay below 2^24), and every machine multiplies them quickly.
template <int kBits>
struct Dot {
  using Input = float;
  struct Split {
    Floats code[4];
  };
  Floats sum;

  static INLINE void store_inputs(Input* to, Ints values) { store_as(to, values); }
  static INLINE Split prepare(Ints quad) {
    Split codes;
    UNROLL for (int i = 0; i < 4; ++i) {
      codes.code[i] = to_floats(lanewise([i](auto r) { return r >> (8 * i) & 0xff; }, quad));
    }
    return codes;
  }
  INLINE void start(int32_t value) { sum = splat(float(value)); }
  INLINE void add(const Split& codes, const Input* four, int /*step*/) {
    UNROLL for (int i = 0; i < 4; ++i) sum = fma(codes.code[i], splat(four[i]), sum);
  }
  INLINE Floats total() const { return sum; }
};

#endif

}  // namespace greenroom::ISA
