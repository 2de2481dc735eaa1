// The floating-point storage types, and the functions of floats that kernels need.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "simd.h"

namespace greenroom::ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

struct Float8 {  // E4M3
  uint8_t bits;
};

INLINE Floats load(const Half* from) {
  return load_with<uint16_t>(from, [](auto r) -> FloatRegister {
#if defined(GREENROOM_AVX512)
    return _mm512_maskz_cvtph_ps(0xffff, __m256i(r));
#elif defined(GREENROOM_AVX2)
    return _mm256_cvtph_ps(__m128i(r));
#elif defined(GREENROOM_NEON)
    return vcvt_f32_f16(float16x4_t(r));
#else
    // Moving the fields into place leaves the exponent 112 too small, for subnormals too.
    const WordRegister bits = __builtin_convertvector(r, WordRegister);
    return FloatRegister((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
  });
}

INLINE Floats load(const BFloat* from) {
  return load_with<uint16_t>(from, [](auto r) {
#if defined(GREENROOM_AVX512)
    return FloatRegister(WordRegister(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(r))) << 16);
#elif defined(GREENROOM_AVX2)
    return FloatRegister(WordRegister(_mm256_cvtepu16_epi32(__m128i(r))) << 16);
#else
    return FloatRegister(__builtin_convertvector(r, WordRegister) << 16);
#endif
  });
}

// With its fields moved into a half's, an E4M3 float keeps its digits and is 256 times smaller.
INLINE Floats load_over_256(const Float8* from) {
#if defined(GREENROOM_X86)
  const auto wide = Register<int16_t, kLanes>(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#else
  const auto wide =
      __builtin_convertvector(read<Register<int8_t, kLanes>>(from), Register<int16_t, kLanes>);
#endif
  const Register<int16_t, kLanes> halves = wide << 7 & ~0x4000;
  return load(reinterpret_cast<const Half*>(&halves));
}

INLINE Floats load(const int8_t* from) {
#if defined(GREENROOM_AVX512)
  return to_floats({IntRegister(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from)))});
#elif defined(GREENROOM_AVX2)
  return to_floats(load_with<int8_t>(from, [](auto r) {
    return IntRegister(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(int64_t(r))));
  }));
#else
  // In two steps, since the compiler would make a single one lane by lane.
  const auto shorts =
      __builtin_convertvector(read<Register<int8_t, kLanes>>(from), Register<int16_t, kLanes>);
  const auto ints = __builtin_convertvector(shorts, Register<int32_t, kLanes>);
  return to_floats(load_ints(&ints));
#endif
}

// Rounds to nearest even. Halves and E4M3 saturate, so that a stored value is always finite.
template <class T>
INLINE T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else if constexpr (std::is_same_v<T, BFloat>) {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    return {uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (std::is_same_v<T, Float8>) {
    const float size = std::min(448.0f, std::fabs(value));
    const uint32_t bits = std::bit_cast<uint32_t>(size) - (120u << 23);
    const uint32_t normal = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    // The last bit of 2^14 is worth 2^-9, a subnormal's step, so the addition does the rounding.
    const uint32_t subnormal = std::bit_cast<uint32_t>(size + 0x1p14f) & 0xf;
    const uint32_t sign = std::bit_cast<uint32_t>(value) >> 24 & 0x80;
    return {uint8_t(sign | (size < 0x1p-6f ? subnormal : normal))};
  } else {
    value = std::clamp(value, -65504.0f, 65504.0f);
#if defined(GREENROOM_X86)
    return {_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)};
#else
    const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
    const float size = std::fabs(value);
    if (size < 0x1p-14f) return {uint16_t(sign | uint32_t(std::nearbyint(size * 0x1p24f)))};
    const uint32_t bits = std::bit_cast<uint32_t>(size) - (112u << 23);
    return {uint16_t(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13)};
#endif
  }
}

// Adding this pushes the fraction out of the mantissa, which rounds to nearest even.
constexpr float kRounder = 0x1.8p23f;

INLINE Ints round_to_ints(Floats v) {
  return lanewise(
      [](auto x) { return IntRegister(x + kRounder) - std::bit_cast<int32_t>(kRounder); }, v);
}

// e^x for x <= 0, to a relative error of 3e-7. It is exactly 1 at 0, and exactly 0 below -80,
// which keeps masked keys weightless and subnormals out of later products.
INLINE Floats exp_nonpositive(Floats v) {
  return lanewise(
      [](FloatRegister x) {
        const auto all = [](float c) { return c - FloatRegister{}; };
        // x = n ln 2 + r, with ln 2 in two pieces so that r keeps its low bits.
        const FloatRegister shifted = fma(x, all(1.44269504f), all(kRounder));
        const FloatRegister n = shifted - kRounder;
        const FloatRegister r = fma(n, all(2.12194440e-4f), fma(n, all(-0.693359375f), x));
        FloatRegister series = all(1.0f / 720);
        UNROLL for (float c : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
          series = fma(series, r, all(c));
        }
        const auto scaled = FloatRegister(WordRegister(series) + (WordRegister(shifted) << 23));
        return x >= -80.0f ? scaled : FloatRegister{};
      },
      v);
}

INLINE float exp_nonpositive(float x) { return exp_nonpositive(splat(x)).part[0][0]; }

// v * sigmoid(z)
INLINE Floats times_sigmoid(Floats v, Floats z) {
  const Floats decay = exp_nonpositive(splat(0.0f) - abs(z));
  const auto shrink = [](auto x, auto sign, auto e) { return sign < 0.0f ? x * e : x; };
  return lanewise(shrink, v, z, decay) / (splat(1.0f) + decay);
}
INLINE Floats silu(Floats v) { return times_sigmoid(v, v); }
INLINE Floats sigmoid(Floats v) { return times_sigmoid(splat(1.0f), v); }

// ln(1 + e^x) = max(x, 0) + 2 atanh(s), where s = e^-|x| / (2 + e^-|x|) is at most a third.
INLINE Floats softplus(Floats v) {
  const Floats decay = exp_nonpositive(splat(0.0f) - abs(v)), s = decay / (splat(2.0f) + decay);
  Floats series = splat(2.0f / 13);
  UNROLL for (int n = 11; n > 0; n -= 2) series = fma(series, s * s, splat(2.0f / n));
  return fma(series, s, max(splat(0.0f), v));
}

// x * P(Z < x) for a standard normal Z. The tail beyond |x| is Abramowitz and Stegun's formula
// 26.2.17, which is within 8e-8.
INLINE Floats gelu(Floats v) {
  const Floats size = abs(v), t = splat(1.0f) / fma(size, splat(0.2316419f), splat(1.0f));
  Floats series = splat(1.330274429f);
  UNROLL for (float c : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
    series = fma(series, t, splat(c));
  }
  const Floats density = exp_nonpositive(v * v * splat(-0.5f)) * splat(0.398942280f);
  return max(splat(0.0f), v) - size * (density * (series * t));
}

INLINE Floats tanh(Floats v) {
  const Floats decay = exp_nonpositive(abs(v) * splat(-2.0f));
  const Floats size = (splat(1.0f) - decay) / (splat(1.0f) + decay);
  return lanewise([](auto x, auto y) { return x < 0.0f ? -y : y; }, v, size);
}

}  // namespace greenroom::ISA
