// Sixteen-lane vectors, built from as many machine registers as that takes.
//
// Kernels are written once against these types, and the extension is compiled once for each
// instruction set. The lane count never changes, so neither does the order of any sum.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(GREENROOM_AVX512) || defined(GREENROOM_AVX2)
#include <immintrin.h>
#define GREENROOM_X86
#elif defined(GREENROOM_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace greenroom::ISA {

constexpr int kLanes = 16;
constexpr int kCacheLine = 64;
#if defined(GREENROOM_AVX512)
constexpr int kRegisterLanes = 16;
#elif defined(GREENROOM_AVX2)
constexpr int kRegisterLanes = 8;
#else
constexpr int kRegisterLanes = 4;
#endif
constexpr int kParts = kLanes / kRegisterLanes;

template <class T, int kCount>
struct RegisterOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount = kRegisterLanes>
using Register = typename RegisterOf<T, kCount>::type;
using FloatRegister = Register<float>;
using IntRegister = Register<int32_t>;
using WordRegister = Register<uint32_t>;

template <class R>
struct Wide {
  R part[kParts];
};
using Floats = Wide<FloatRegister>;
using Ints = Wide<IntRegister>;

constexpr int ceil_div(int n, int step) { return (n + step - 1) / step; }
constexpr int round_up(int n, int step) { return ceil_div(n, step) * step; }

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class F, class... R>
INLINE auto lanewise(F f, Wide<R>... in) {
  Wide<decltype(f(in.part[0]...))> out;
  UNROLL for (int i = 0; i < kParts; ++i) out.part[i] = f(in.part[i]...);
  return out;
}

// Sixteen values of type T from memory, each register's worth passed through `widen`.
template <class T, class F>
INLINE auto load_with(const void* from, F widen) {
  Wide<decltype(widen(Register<T>{}))> out;
  UNROLL for (int i = 0; i < kParts; ++i) {
    out.part[i] = widen(read<Register<T>>(static_cast<const T*>(from) + i * kRegisterLanes));
  }
  return out;
}

INLINE Floats load(const float* from) {
  return load_with<float>(from, [](auto r) { return r; });
}
INLINE Ints load_ints(const void* from) {
  return load_with<int32_t>(from, [](auto r) { return r; });
}
template <class R>
INLINE void store(void* to, Wide<R> v) {
  UNROLL for (int i = 0; i < kParts; ++i) {
    const R part = v.part[i];
    std::memcpy(static_cast<char*>(to) + i * sizeof(R), &part, sizeof(R));
  }
}

template <class T>
INLINE Wide<Register<T>> splat(T value) {
  Wide<Register<T>> out;
  UNROLL for (int i = 0; i < kParts; ++i) out.part[i] = value - Register<T>{};
  return out;
}

INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_ints(kNumbers);
}

#define LANEWISE_OPERATOR(op)                               \
  template <class R>                                        \
  INLINE auto operator op(Wide<R> a, Wide<R> b) {           \
    return lanewise([](R x, R y) { return x op y; }, a, b); \
  }
LANEWISE_OPERATOR(+)
LANEWISE_OPERATOR(-)
LANEWISE_OPERATOR(*)
LANEWISE_OPERATOR(/)
LANEWISE_OPERATOR(|)
#undef LANEWISE_OPERATOR

INLINE Floats max(Floats a, Floats b) {
  return lanewise([](auto x, auto y) { return x > y ? x : y; }, a, b);
}
INLINE Floats min(Floats a, Floats b) {
  return lanewise([](auto x, auto y) { return x < y ? x : y; }, a, b);
}
INLINE Floats abs(Floats a) {
  return lanewise([](auto x) { return FloatRegister(IntRegister(x) & 0x7fffffff); }, a);
}
INLINE Floats to_floats(Ints a) {
  return lanewise([](auto x) { return __builtin_convertvector(x, FloatRegister); }, a);
}

// a * b + c. The portable build rounds twice, which is why it has a numerics id of its own.
INLINE FloatRegister fma(FloatRegister a, FloatRegister b, FloatRegister c) {
#if defined(GREENROOM_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(GREENROOM_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(GREENROOM_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}
INLINE Floats fma(Floats a, Floats b, Floats c) {
  return lanewise([](auto x, auto y, auto z) { return fma(x, y, z); }, a, b, c);
}

// Folds lane i with lane i + 8, then with i + 4, i + 2 and i + 1.
template <class T, int kCount, class F>
INLINE T fold_register(Register<T, kCount> r, F f) {
  if constexpr (kCount == 4) {
    return f(f(r[0], r[2]), f(r[1], r[3]));
  } else {
    Register<T, kCount / 2> halves[2];
    std::memcpy(halves, &r, sizeof r);
    return fold_register<T, kCount / 2>(f(halves[0], halves[1]), f);
  }
}
template <class T, class F>
INLINE T fold(Wide<Register<T>> v, F f) {
  UNROLL for (int half = kParts / 2; half > 0; half /= 2) {
    UNROLL for (int i = 0; i < half; ++i) v.part[i] = f(v.part[i], v.part[i + half]);
  }
  return fold_register<T, kRegisterLanes>(v.part[0], f);
}
INLINE float sum_lanes(Floats v) {
  return fold<float>(v, [](auto a, auto b) { return a + b; });
}
INLINE int32_t sum_lanes(Ints v) {
  return fold<int32_t>(v, [](auto a, auto b) { return a + b; });
}
INLINE float max_lane(Floats v) {
  return fold<float>(v, [](auto a, auto b) { return a > b ? a : b; });
}

// Replaces each byte, which must be below 16, with that entry of the table.
INLINE Ints look_up_bytes(const uint8_t (&table)[16], Ints indices) {
  return lanewise(
      [&](IntRegister r) {
#if defined(GREENROOM_AVX512)
        return IntRegister(_mm512_shuffle_epi8(
            _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(table)), __m512i(r)));
#elif defined(GREENROOM_AVX2)
        return IntRegister(
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(r)));
#elif defined(GREENROOM_NEON)
        return IntRegister(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(r)));
#else
        auto bytes = Register<uint8_t, 16>(r);
        for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
        return IntRegister(bytes);
#endif
      },
      indices);
}

// Bit i is set where a[i] >= b[i].
INLINE uint32_t lanes_at_least(Floats a, Floats b) {
  uint32_t mask = 0;
  UNROLL for (int i = 0; i < kParts; ++i) {
#if defined(GREENROOM_AVX512)
    const uint32_t bits = _mm512_cmp_ps_mask(a.part[i], b.part[i], _CMP_GE_OQ);
#elif defined(GREENROOM_AVX2)
    const uint32_t bits = _mm256_movemask_ps(_mm256_cmp_ps(a.part[i], b.part[i], _CMP_GE_OQ));
#else
    const IntRegister set = (a.part[i] >= b.part[i]) & IntRegister{1, 2, 4, 8};
    const uint32_t bits = set[0] | set[1] | set[2] | set[3];
#endif
    mask |= bits << (i * kRegisterLanes);
  }
  return mask;
}

}  // namespace greenroom::ISA
