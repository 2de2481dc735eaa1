// Attention of a few queries to one segment of keys: the inner loops of both attention ops.
//
// Keys are cut into segments at absolute positions. A query's result for a segment depends on that
// query and those keys alone, since a masked key has a weight of exactly zero.
#pragma once

#include "pages.h"

namespace greenroom::ISA {

constexpr int kSegment = 256;
constexpr int kSegmentPages = kSegment / kPage;
constexpr int kQueryTileRows = kParts <= 2 ? 6 : 3;
constexpr int kPagesAhead = 4;

// How many vectors of sums each query of a tile can keep in registers.
constexpr int vectors_per_query(int rows) {
  return kParts == 1 || rows * kParts <= 2 ? 4 : rows * kParts <= 6 ? 2 : 1;
}

// The softmax-weighted sum over some keys, not yet divided by the total weight. The weights are
// relative to `peak`, the highest score. A vector of sums follows the header in memory.
struct alignas(kCacheLine) Partial {
  float peak, weight;

  float* sums() { return reinterpret_cast<float*>(this + 1); }
  static int size(int padded_dim) { return 1 + padded_dim / kLanes; }  // in units of Partial

  void clear(int padded_dim) {
    peak = -kInfinity;
    weight = 0;
    std::fill_n(sums(), padded_dim, 0.0f);
  }

  // Segments must be merged in order.
  INLINE void merge(Partial& later, int padded_dim) {
    if (later.weight == 0) return;
    const float decay = exp_nonpositive(-std::fabs(peak - later.peak));
    const float own = peak < later.peak ? decay : 1, other = peak < later.peak ? 1 : decay;
    peak = std::max(peak, later.peak);
    weight = weight * own + later.weight * other;
    for (int d = 0; d < padded_dim; d += kLanes) {
      store(sums() + d, fma(load(sums() + d), splat(own), load(later.sums() + d) * splat(other)));
    }
  }
};

// The keys that a query sees, counted from the start of the segment.
struct Visible {
  int begin, end;
};

template <class T>
struct Segment {
  // Keys of each page, then values of each page, then the first keys of the next segment: the
  // order of reading, so that the page to prefetch is always kPagesAhead entries on. Entries past
  // a sequence's end repeat its last page.
  const T* pages[2 * kSegmentPages + kPagesAhead];
  int num_pages;
  int dim, padded_dim;

  template <int kRows>
  __attribute__((noinline, flatten)) void attend(const float* queries, const Visible* visible,
                                                 Partial* partials) const {
    // Queries come in order of position, so the first and last bound what any of them sees.
    const int begin = visible[0].begin, end = visible[kRows - 1].end;
    const int first_page = begin / kPage, end_page = ceil_div(end, kPage);
    constexpr int kWidth = vectors_per_query(kRows);
    alignas(kCacheLine) float scores[kRows][kSegment];

    for (int page = first_page / kWidth * kWidth; page < end_page; page += kWidth) {
      score<kRows, kWidth>(queries, page, scores);
    }
    const int stride = Partial::size(padded_dim);
    for (int r = 0; r < kRows; ++r) {
      weigh(scores[r], first_page, end_page, visible[r], partials[r * stride]);
    }
    mix_channels<kRows>(scores, begin, end, partials);
  }

  // The two halves of `attend`, for ops that look at the scores between them.
  template <int kRows>
  __attribute__((noinline, flatten)) void score_pages(const float* queries,
                                                      float (*scores)[kSegment]) const {
    constexpr int kWidth = vectors_per_query(kRows);
    for (int page = 0; page < num_pages; page += kWidth)
      score<kRows, kWidth>(queries, page, scores);
  }

  template <int kRows>
  __attribute__((noinline, flatten)) void mix_scores(float (*scores)[kSegment], int end,
                                                     Partial* partials) const {
    for (int r = 0; r < kRows; ++r) {
      weigh(scores[r], 0, num_pages, {0, end}, partials[r * Partial::size(padded_dim)]);
    }
    mix_channels<kRows>(scores, 0, end, partials);
  }

 private:
  template <int kRows>
  INLINE void mix_channels(const float (*weights)[kSegment], int begin, int end,
                           Partial* partials) const {
    constexpr int kWidth = vectors_per_query(kRows);
    int d = 0;
    for (; d + kWidth * kLanes <= padded_dim; d += kWidth * kLanes) {
      mix<kRows, kWidth>(weights, begin, end, d, partials);
    }
    for (; d < padded_dim; d += kLanes) mix<kRows, 1>(weights, begin, end, d, partials);
  }

  template <int kRows, int kWidth>
  INLINE void score(const float* queries, int page, float (*scores)[kSegment]) const {
    Floats sums[kRows][kWidth];
    const T *keys[kWidth], *ahead[kWidth];
    UNROLL for (int p = 0; p < kWidth; ++p) {
      keys[p] = pages[std::min(page + p, num_pages - 1)];
      ahead[p] = pages[page + p + kPagesAhead];
      UNROLL for (int r = 0; r < kRows; ++r) sums[r][p] = splat(0.0f);
    }
    if constexpr (std::is_same_v<T, int8_t>) {  // the scales, which no loop below runs over
      UNROLL for (int p = 0; p < kWidth; ++p) {
        __builtin_prefetch(ahead[p] + kPage * padded_dim, 0, 3);
        __builtin_prefetch(
            pages[num_pages + std::min(page + p, num_pages - 1)] + kPage * padded_dim, 0, 3);
      }
    }
    for (int pair = 0; pair < dim; pair += 2) {
      UNROLL for (int p = 0; p < kWidth; ++p) __builtin_prefetch(ahead[p] + pair * kPage, 0, 3);
      UNROLL for (int half = 0; half < 2; ++half) {
        const int d = pair + half;
        Floats key[kWidth];
        UNROLL for (int p = 0; p < kWidth; ++p) key[p] = load_unscaled(keys[p] + d * kPage);
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats query = splat(queries[r * dim + d]);
          UNROLL for (int p = 0; p < kWidth; ++p) sums[r][p] = fma(key[p], query, sums[r][p]);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int p = 0; p < kWidth; ++p) {
        store(scores[r] + (page + p) * kPage, apply_scales(sums[r][p], keys[p], padded_dim));
      }
    }
  }

  // Turns one query's scores into the weights of unscaled values, in place. An unwritten slot's
  // scale may spoil its own weight, which `mix` never reaches.
  INLINE void weigh(float* scores, int first_page, int end_page, Visible visible,
                    Partial& partial) const {
    const int begin = first_page * kPage, end = end_page * kPage;
    // Unwritten slots may hold anything, so hidden scores are overwritten and never computed with.
    for (int t = begin; t < visible.begin && t < end; ++t) scores[t] = -kInfinity;
    for (int t = std::max(visible.end, begin); t < end; ++t) scores[t] = -kInfinity;
    Floats peaks = splat(std::numeric_limits<float>::lowest());
    for (int t = begin; t < end; t += kLanes) peaks = max(peaks, load(scores + t));
    partial.peak = max_lane(peaks);
    const Floats peak = splat(partial.peak);
    Floats total = splat(0.0f);
    for (int t = begin; t < end; t += kLanes) {
      const Floats weights = exp_nonpositive(load(scores + t) - peak);
      store(scores + t, apply_scales(weights, pages[num_pages + t / kPage], padded_dim));
      total = total + weights;
    }
    partial.weight = sum_lanes(total);
  }

  template <int kRows, int kWidth>
  INLINE void mix(const float (*weights)[kSegment], int begin, int end, int d,
                  Partial* partials) const {
    Floats sums[kRows][kWidth];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int c = 0; c < kWidth; ++c) sums[r][c] = splat(0.0f);
    }
    for (int t = begin; t < end;) {
      const int page = t / kPage, offset = t % kPage * padded_dim + d;
      const T* values = pages[num_pages + page] + offset;
      const T* ahead = pages[num_pages + page + kPagesAhead] + offset;
      for (const int stop = std::min(end, (page + 1) * kPage); t < stop; ++t) {
        Floats value[kWidth];
        UNROLL for (int c = 0; c < kWidth; ++c) {
          if (c * kLanes * sizeof(T) % kCacheLine == 0)
            __builtin_prefetch(ahead + c * kLanes, 0, 3);
          value[c] = load_unscaled(values + c * kLanes);
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats weight = splat(weights[r][t]);
          UNROLL for (int c = 0; c < kWidth; ++c) sums[r][c] = fma(value[c], weight, sums[r][c]);
        }
        values += padded_dim;
        ahead += padded_dim;
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      float* out = partials[r * Partial::size(padded_dim)].sums() + d;
      UNROLL for (int c = 0; c < kWidth; ++c) store(out + c * kLanes, sums[r][c]);
    }
  }
};

}  // namespace greenroom::ISA
