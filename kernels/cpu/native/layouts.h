// What one group of a panel (32 inputs by 32 columns) holds in each format, and how it is
// multiplied. A group has two halves of 16 columns, one column a lane.
//
// Every output is summed in input order, whatever the tile's shape: that is the bit-for-bit
// promise.
#pragma once

#include "dot.h"
#include "floats.h"
#include "matrix.h"

namespace greenroom::ISA {

constexpr int kHalves = kPanel / kLanes;

template <class T>
struct FloatWeights {
  static constexpr int kInputsPerScale = 0;
  T values[kGroup][kLanes];

  void set_scale(int, const Half*) {}
  INLINE Floats of_input(int k) const { return load(values[k]); }
};

// Eight bits have too little range to do without a scale.
template <>
struct FloatWeights<Float8> {
  static constexpr int kInputsPerScale = kGroup;
  Half scales[kLanes];
  Float8 values[kGroup][kLanes];

  void set_scale(int lane, const Half* scale) { scales[lane] = *scale; }
  INLINE Floats of_input(int k) const {
    return load_over_256(values[k]) * (load(scales) * splat(256.0f));
  }
};

// Floats, widened as they are read and multiplied by 32-bit activations.
template <class T>
struct DenseLayout {
  using Value = T;
  using Weights = FloatWeights<T>;
  static constexpr int kInputsPerScale = Weights::kInputsPerScale;
  static constexpr bool kHasMinimums = false;
  static constexpr int kTileRows = kParts == 1 ? 8 : kParts == 2 ? 6 : 3;
  static constexpr int kFewRows = 2;  // up to these, a tile waits for memory

  struct Inputs {
    float values[kGroup];
  };

  static void set_column(Weights& to, int lane, const T* values, const Half* scale, const Half*) {
    for (int k = 0; k < kGroup; ++k) to.values[k][lane] = values[k];
    to.set_scale(lane, scale);
  }

  static Floats weights_of_input(const Weights& w, int k) { return w.of_input(k); }

  static INLINE void prepare(const float* from, Inputs& to) { std::memcpy(&to, from, sizeof to); }

  template <int kRows, int kWidth>
  static INLINE void accumulate(const Weights* w, const Inputs* x, size_t row_stride,
                                Floats (&sums)[kRows][kWidth]) {
    _Pragma("GCC unroll 4") for (int k = 0; k < kGroup; ++k) {
      Floats weights[kWidth];
      UNROLL for (int h = 0; h < kWidth; ++h) weights[h] = w[h].of_input(k);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats input = splat(x[r * row_stride].values[k]);
        UNROLL for (int h = 0; h < kWidth; ++h) sums[r][h] = fma(weights[h], input, sums[r][h]);
      }
    }
  }
};

enum Levels {
  kCentred,       // codes count from the middle of their range
  kFromMinimum,   // codes count from a stored minimum
  kFloat4Levels,  // codes are E2M1 floats, which doubled are whole numbers
};

// weight = scale * (code - kZero) + minimum, multiplied by activations rounded to 8 bits with one
// scale for each group of each row. Sums within a group are integers, and so exact.
template <int kBits, Levels kLevels = kCentred, int kScaleSpan = kGroup>
struct QuantizedLayout {
  using Value = uint8_t;
  static constexpr bool kMinimums = kLevels == kFromMinimum;
  static constexpr int kLevelBits = kLevels == kFloat4Levels ? 5 : kBits;
  using Sum = Dot<kLevelBits>;
  static constexpr int kInputsPerScale = kScaleSpan;
  static constexpr bool kHasMinimums = kMinimums;
  static constexpr int kTileRows = kParts == 1 ? 6 : kParts == 2 ? 4 : 2;
  static constexpr int kFewRows = 6;
  static constexpr int kZero = kMinimums ? 0 : 1 << (kLevelBits - 1);
  static constexpr int kScales = kGroup / kScaleSpan;
  static constexpr int kQuads = kGroup / 4;

  // Codes lie in planes of 64 bytes: four consecutive inputs for each of 16 columns. With 8 bits,
  // plane q is quad q. With fewer, planes 0 to 3 hold the low four bits of two quads each, and
  // the remaining planes hold the higher bits.
  struct Weights {
    Half scales[kScales + kMinimums][kLanes];  // the minimums come last
    uint8_t planes[kBits][kLanes][4];
  };
  struct Inputs {
    typename Sum::Input values[kGroup];
    float scale;
    float total;              // of the group's activations, which the minimum multiplies
    int32_t starts[kScales];  // -kZero * the sum of values, which takes the codes' offset out
  };

  static constexpr int kHighBits = kBits - 4;
  static constexpr int high_plane(int quad) { return 4 + quad * kHighBits / 8; }
  static constexpr int high_shift(int quad) { return quad * kHighBits % 8; }
  static constexpr uint32_t kLowMask = 0x0f0f0f0f;
  static constexpr uint32_t kHighMask = ((1 << kHighBits) - 1) * 0x01010101;

  static void set_column(Weights& to, int lane, const uint8_t* codes, const Half* scales,
                         const Half* minimums) {
    uint32_t planes[kBits] = {};
    UNROLL for (int q = 0; q < kQuads; ++q) {
      const auto quad = read<uint32_t>(codes + 4 * q);
      if constexpr (kBits == 8) {
        planes[q] = quad;
      } else {
        planes[q / 2] |= (quad & kLowMask) << (q % 2 * 4);
        if constexpr (kBits > 4) planes[high_plane(q)] |= (quad >> 4 & kHighMask) << high_shift(q);
      }
    }
    for (int p = 0; p < kBits; ++p) std::memcpy(to.planes[p][lane], &planes[p], 4);
    for (int s = 0; s < kScales; ++s) to.scales[s][lane] = scales[s];
    if constexpr (kMinimums) to.scales[kScales][lane] = *minimums;
  }

  static INLINE Ints quad(const Weights& w, int q) {
    if constexpr (kBits == 8) return load_ints(w.planes[q]);
    Ints codes = load_with<uint32_t>(
        w.planes[q / 2], [q](auto r) { return IntRegister(r >> (q % 2 * 4) & kLowMask); });
    if constexpr (kBits > 4 && kBits < 8) {
      codes = codes | load_with<uint32_t>(w.planes[high_plane(q)], [q](auto r) {
                const int shift = high_shift(q) - 4;
                return IntRegister((shift < 0 ? r << -shift : r >> shift) & kHighMask << 4);
              });
    }
    if constexpr (kLevels == kFloat4Levels) {
      static constexpr uint8_t kLevelOfCode[] = {16, 17, 18, 19, 20, 22, 24, 28,
                                                 16, 15, 14, 13, 12, 10, 8,  4};
      return look_up_bytes(kLevelOfCode, codes);
    }
    return codes;
  }

  static Floats weights_of_input(const Weights& w, int k) {
    const Ints codes =
        lanewise([k](auto r) { return (r >> (k % 4 * 8) & 0xff) - kZero; }, quad(w, k / 4));
    const Floats scaled = to_floats(codes) * load(w.scales[k / kScaleSpan]);
    if constexpr (kMinimums) return scaled + load(w.scales[kScales]);
    return scaled;
  }

  static INLINE void prepare(const float* from, Inputs& to) {
    const Floats first = load(from), second = load(from + kLanes);
    const float largest = max_lane(max(abs(first), abs(second)));
    const Floats inverse = splat(largest > 1e-30f ? 127 / largest : 0.0f);
    const Ints low = round_to_ints(first * inverse), high = round_to_ints(second * inverse);
    Sum::store_inputs(to.values, low);
    Sum::store_inputs(to.values + kLanes, high);
    to.scale = largest * (1.0f / 127);
    const int32_t total = sum_lanes(low + high);
    if constexpr (kMinimums) to.total = to.scale * float(total);
    to.starts[0] = -kZero * (kScales == 1 ? total : sum_lanes(low));
    if constexpr (kScales == 2) to.starts[1] = -kZero * total - to.starts[0];
  }

  template <int kRows, int kWidth>
  static INLINE void accumulate(const Weights* w, const Inputs* x, size_t row_stride,
                                Floats (&sums)[kRows][kWidth]) {
    UNROLL for (int s = 0; s < kScales; ++s) {
      Sum dots[kRows][kWidth];
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int h = 0; h < kWidth; ++h) dots[r][h].start(x[r * row_stride].starts[s]);
      }
      UNROLL for (int step = 0; step < kQuads / kScales; ++step) {
        const int q = s * kQuads / kScales + step;
        decltype(Sum::prepare({})) codes[kWidth];
        UNROLL for (int h = 0; h < kWidth; ++h) codes[h] = Sum::prepare(quad(w[h], q));
        UNROLL for (int r = 0; r < kRows; ++r) {
          UNROLL for (int h = 0; h < kWidth; ++h) {
            dots[r][h].add(codes[h], x[r * row_stride].values + 4 * q, step);
          }
        }
      }
      UNROLL for (int h = 0; h < kWidth; ++h) {
        const Floats scale = load(w[h].scales[s]);
        UNROLL for (int r = 0; r < kRows; ++r) {
          sums[r][h] = fma(dots[r][h].total(), scale * splat(x[r * row_stride].scale), sums[r][h]);
        }
      }
    }
    if constexpr (kMinimums) {
      UNROLL for (int h = 0; h < kWidth; ++h) {
        const Floats minimum = load(w[h].scales[kScales]);
        UNROLL for (int r = 0; r < kRows; ++r) {
          sums[r][h] = fma(minimum, splat(x[r * row_stride].total), sums[r][h]);
        }
      }
    }
  }
};

}  // namespace greenroom::ISA
