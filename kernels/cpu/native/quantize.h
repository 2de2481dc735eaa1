// Rounding float weights to codes at load, by the rules of GGUF's Q8_0 and Q4_0.
#pragma once

#include "floats.h"
#include "matrix.h"

namespace greenroom::ISA {

// Turns 32 weights into 32 codes, and returns their scale.
template <class T>
Half quantize_group(const T* from, int bits, uint8_t* codes) {
  float values[kGroup];
  const Floats first = load(from), second = load(from + kLanes);
  store(values, first);
  store(values + kLanes, second);
  const float largest = max_lane(max(abs(first), abs(second)));
  float scale = largest / 127;
  if (bits == 4) {
    // The first weight of the largest size becomes -8, so the lopsided range is fully used.
    const uint32_t at_largest = lanes_at_least(abs(first), splat(largest)) |
                                lanes_at_least(abs(second), splat(largest)) << kLanes;
    scale = values[std::countr_zero(at_largest) % kGroup] / -8;
  }
  const float inverse = std::fabs(scale) > 1e-30f ? 1 / scale : 0;
  if (bits == 4) {
    for (int k = 0; k < kGroup; ++k) codes[k] = std::min(15, int(values[k] * inverse + 8.5f));
  } else {
    for (int k = 0; k < kGroup; ++k) {
      const float x = values[k] * inverse;
      codes[k] = 128 + int(x + std::copysign(0.49999997f, x));  // ties round away from zero
    }
  }
  return narrow<Half>(scale);
}

}  // namespace greenroom::ISA
