// Cutting rows into tiles whose height is known at compile time, so that sums stay in registers.
#pragma once

#include <type_traits>

#include "simd.h"

namespace greenroom::ISA {

// Calls f with `rows` as an integral_constant.
template <int kMost, class F>
INLINE void with_height(int rows, const F& f) {
  if (rows == kMost) return f(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_height<kMost - 1>(rows, f);
}

// Calls f(height, first row) for the fewest tiles that cover the rows. Their heights differ by at
// most one, since a short last tile would load as many weights for less arithmetic.
template <int kMost, class F>
INLINE void for_each_tile(int rows, const F& f) {
  for (int first = 0, tiles = ceil_div(rows, kMost); tiles > 0; --tiles) {
    const int height = ceil_div(rows - first, tiles);
    with_height<kMost>(height, [&](auto constant) { f(constant, first); });
    first += height;
  }
}

}  // namespace greenroom::ISA
