// A store of one vector for every few tokens.
//
// Its part of a block is [entry][channel], followed in kInt8 by a scale for each entry. An entry's
// channels lie together, so that a selected one is read without its neighbours.
#pragma once

#include "cache.h"
#include "pages.h"

namespace greenroom::ISA {

struct Entries {
  Store store;
  int width;
  int reach;  // of a window

  int padded() const { return round_up(width, kLanes); }
  int complete_at(int position) const { return store.entries_before(position + 1); }

  // `values` is padded, and is overwritten.
  void write(const Span& span, int index, float* values) const {
    at(span, index, [&]<class T>(T* to, float* scale) {
      if constexpr (std::is_same_v<T, int8_t>) {
        *scale = round_to_codes(values, width);
        for (int c = 0; c < padded(); ++c) to[c] = int8_t(values[c]);
      } else {
        for (int c = 0; c < padded(); ++c) to[c] = narrow<T>(values[c]);
      }
    });
  }

  INLINE void read(const Span& span, int index, float* to) const {
    at(span, index, [to, size = padded()]<class T>(const T* from, const float* scale) {
      for (int c = 0; c < size; c += kLanes) {
        Floats values = load_unscaled(from + c);
        if constexpr (std::is_same_v<T, int8_t>) values = values * splat(*scale);
        if constexpr (std::is_same_v<T, Float8>) values = values * splat(256.0f);
        ISA::store(to + c, values);
      }
    });
  }

 private:
  // Calls f with an entry's channels, and with its scale, which only kInt8 has.
  template <class F>
  INLINE void at(const Span& span, unsigned index, const F& f) const {
    const unsigned each = store.block_size() / store.every, slot = index % each;
    const auto visit = [&]<class T>(T) {
      T* first = store.in_block<T>(span, index / each);
      f(first + slot * padded(), reinterpret_cast<float*>(first + each * padded()) + slot);
    };
    switch (store.type) {
      case Store::kFloat32:
        return visit(float{});
      case Store::kFloat16:
        return visit(Half{});
      case Store::kBFloat16:
        return visit(BFloat{});
      case Store::kFloat8:
        return visit(Float8{});
      case Store::kInt8:
        return visit(int8_t{});
    }
  }
};

}  // namespace greenroom::ISA
