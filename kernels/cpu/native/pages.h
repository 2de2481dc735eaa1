// How a page stores one head's keys, or its values: 16 tokens' numbers, then their scales if any.
//
// A number is what `load_unscaled` reads times its token's scale. Attention applies that scale to
// the token's score or weight, which is one product in place of one for each channel.
#pragma once

#include "floats.h"

namespace greenroom::ISA {

constexpr int kPage = kLanes;  // tokens whose keys lie side by side, one a lane

// In units of T.
template <class T>
constexpr size_t page_length(int padded_dim) {
  return kPage * (padded_dim + (std::is_same_v<T, int8_t> ? sizeof(float) : 0));
}

template <class T>
INLINE Floats load_unscaled(const T* from) {
  if constexpr (std::is_same_v<T, Float8>) {
    return load_over_256(from);
  } else {
    return load(from);
  }
}

// Multiplies each lane by the scale of that token of the page.
template <class T>
INLINE Floats apply_scales(Floats v, const T* page, int padded_dim) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return v * load(reinterpret_cast<const float*>(page + kPage * padded_dim));
  } else if constexpr (std::is_same_v<T, Float8>) {
    return v * splat(256.0f);
  } else {
    return v;
  }
}

// Replaces a head with its 8-bit codes, and returns their scale. That is finite whatever the head
// holds, so that a weight of zero hides the token.
INLINE float round_to_codes(float* head, int dim) {
  const int padded_dim = round_up(dim, kLanes);
  std::fill(head + dim, head + padded_dim, 0.0f);
  Floats sizes = splat(0.0f);
  for (int d = 0; d < padded_dim; d += kLanes) sizes = max(abs(load(head + d)), sizes);
  const float scale = std::min(max_lane(sizes), std::numeric_limits<float>::max()) / 127;
  const Floats divisor = splat(std::max(scale, std::numeric_limits<float>::min()));
  for (int d = 0; d < padded_dim; d += kLanes) {
    const Floats codes = min(max(load(head + d) / divisor, splat(-127.0f)), splat(127.0f));
    store(head + d, codes + splat(kRounder) - splat(kRounder));
  }
  return scale;
}

// Stores channel d of a token at page[first + d * stride]. `head` has room for a whole number of
// vectors, and is overwritten.
template <class T>
INLINE void write_token(float* __restrict head, int dim, T* __restrict page, int token, int first,
                        int stride) {
  if constexpr (std::is_same_v<T, int8_t>) {
    const float scale = round_to_codes(head, dim);
    std::memcpy(page + kPage * round_up(dim, kLanes) + token * sizeof scale, &scale, sizeof scale);
    for (int d = 0; d < dim; ++d) page[first + d * stride] = int8_t(head[d]);
  } else {
    for (int d = 0; d < dim; ++d) page[first + d * stride] = narrow<T>(head[d]);
  }
}

}  // namespace greenroom::ISA
