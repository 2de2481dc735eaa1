// A layer's pages and queries, as every op that attends to the cache sees them.
#pragma once

#include "sampler.h"
#include "segment.h"
#include "sparse.h"

namespace greenroom::ISA {

// Enough queries to reuse a segment from the cache, and few enough to share a chunk among threads.
constexpr int kQueriesPerUnit = 48;
// With fewer units than this for each thread, their segments become separate tasks.
constexpr int kUnitsPerThread = 8;
// Unless their results, which then all wait to be merged, would take more than this.
constexpr size_t kMostPartialBytes = 32 << 20;

// The queries of some consecutive rows that share one KV head: query i is head i % heads_per_kv
// of row i / heads_per_kv. Reading a key once serves them all.
struct Unit {
  int first_row, rows, kv_head;
  int first_segment, end_segment;
  size_t first_partial = 0;  // where its segments' results wait, when they are separate tasks
};

using SegmentScores = float[kSegment];

// For queries that all see the segment's first `end` keys.
template <class T>
void attend_alike(const Segment<T>& segment, const float* queries, int count, int end,
                  Partial* partials);
// Those of unwritten slots may be anything.
template <class T>
void score_segment(const Segment<T>& segment, const float* queries, int count,
                   SegmentScores* scores);

// The span's rows in this part, counted from its first.
inline std::pair<int, int> rows_in(const Span& span, Part part) {
  if (part == Part::kNothing || part == Part::kAll) return {0, part == Part::kAll ? span.count : 0};
  const int edge = std::clamp(span.sampler->prompt_length - span.start, 0, span.count);
  return part == Part::kPrompt ? std::pair{0, edge} : std::pair{edge, span.count};
}

template <class T>
struct Paged : Attended {
  int dim, padded_dim, heads_per_kv, partial_size, pages_per_block;
  size_t values_offset;  // from a page's keys, or 0 if it has no values

  explicit Paged(const Attended& layer, bool has_values = true)
      : Attended(layer),
        dim(shape.head_dim),
        padded_dim(round_up(dim, kLanes)),
        heads_per_kv(shape.heads / shape.kv_heads),
        partial_size(Partial::size(padded_dim)),
        pages_per_block(cache.block_size() / (kPage * cache.every)),
        values_offset(has_values ? page_length<T>(padded_dim) : 0) {
    if (cache.block_size() % (kPage * cache.every))
      throw std::invalid_argument("blocks must hold whole pages");
  }

  T* keys_of(const Span& span, int page, int kv_head) const {
    const size_t tile = page % pages_per_block * shape.kv_heads + kv_head;
    return cache.template in_block<T>(span, page / pages_per_block) +
           tile * (page_length<T>(padded_dim) + values_offset);
  }

  // Of the first channels, as many as the rotation is wide, each turns with the one half as many
  // on.
  void rotate(const float* __restrict head, int row, float scale, float* __restrict to) const {
    const int half = rotation.width / 2;
    const float *cos = rotation.row(row), *sin = cos + half;
    for (int i = 0; i < half; ++i) {
      to[i] = (head[i] * cos[i] - head[half + i] * sin[i]) * scale;
      to[half + i] = (head[half + i] * cos[i] + head[i] * sin[i]) * scale;
    }
    for (int i = 2 * half; i < dim; ++i) to[i] = head[i] * scale;
  }

  void write_row(const Row& row, int r, const float* k, const float* v) const {
    if (!cache.makes_entry_at(row.position)) return;
    thread_local Scratch scratch;
    float* channels = scratch.get<float>(padded_dim);
    const int entry = row.position / cache.every, lane = entry % kPage;
    for (int head = 0; head < shape.kv_heads; ++head) {
      T* keys = keys_of(*row.span, entry / kPage, head);
      rotate(k + head * dim, r, 1, channels);
      write_token(channels, dim, keys, lane, lane, kPage);
      if (!values_offset) continue;
      std::copy_n(v + head * dim, dim, channels);
      write_token(channels, dim, keys + values_offset, lane, lane * padded_dim, 1);
    }
  }

  // The keys that a row sees. Neither bound falls from one row of a span to the next.
  int first_visible(const Span& span, int position) const {
    const int first = std::min(position, shape.first_key);
    const int window_end = (shape.is_anchored ? span.start : position) + 1;
    return shape.window ? std::max(first, window_end - shape.window) : first;
  }
  int end_visible(const Span& span, int position) const {
    return shape.sees_ahead ? span.start + span.count : cache.entries_before(position + 1);
  }

  std::vector<Unit> plan(const Step& step, Part part, int most_queries = kQueriesPerUnit) const {
    const int rows_per_unit = std::max(1, most_queries / heads_per_kv);
    std::vector<Unit> units;
    for (const Span& span : step.spans) {
      const auto [first, end] = rows_in(span, part);
      for (int head = 0; head < shape.kv_heads; ++head) {
        for (int done = first; done < end; done += rows_per_unit) {
          const int rows = std::min(rows_per_unit, end - done), position = span.start + done;
          units.push_back({span.first_row + done, rows, head,
                           first_visible(span, position) / kSegment,
                           ceil_div(end_visible(span, position + rows - 1), kSegment)});
        }
      }
    }
    return units;
  }

  int num_queries(const Unit& unit) const { return unit.rows * heads_per_kv; }
  size_t partials_per_segment(const Unit& unit) const { return num_queries(unit) * partial_size; }
  size_t offset_in_row(const Unit& unit, int query) const {
    return (unit.kv_head * heads_per_kv + query % heads_per_kv) * dim;
  }

  const float* gather_queries(const Unit& unit) const {
    thread_local Scratch scratch;
    float* queries = scratch.get<float>(num_queries(unit) * dim);
    for (int i = 0; i < num_queries(unit); ++i) {
      const int row = unit.first_row + i / heads_per_kv;
      rotate(q.row(row) + offset_in_row(unit, i), row, shape.scale, queries + i * dim);
    }
    return queries;
  }

  // `keys_at` gives each page's keys, and then those of kPagesAhead more to prefetch.
  template <class F>
  INLINE Segment<T> segment_of(int pages, F keys_at) const {
    Segment<T> segment;
    segment.dim = dim;
    segment.padded_dim = padded_dim;
    segment.num_pages = pages;
    for (int p = 0; p < pages + kPagesAhead; ++p) {
      const T* keys = keys_at(p);
      if (p < pages) segment.pages[p] = keys;
      segment.pages[pages + p] = p < pages ? keys + values_offset : keys;
    }
    std::fill(segment.pages + 2 * pages + kPagesAhead, std::end(segment.pages), segment.pages[0]);
    return segment;
  }

  INLINE Segment<T> segment_at(const Step& step, const Unit& unit, int index) const {
    const Row& row = step.rows[unit.first_row];
    const int first_page = index * kSegmentPages;
    const int last_page = (end_visible(*row.span, row.position + unit.rows - 1) - 1) / kPage;
    return segment_of(std::min(kSegmentPages, last_page + 1 - first_page), [&](int p) {
      return keys_of(*row.span, std::min(first_page + p, last_page), unit.kv_head);
    });
  }

  // Keys alone are read, so the pages to prefetch are the next segment's.
  void score(const Step& step, const Unit& unit, const float* queries, int index,
             SegmentScores* scores) const {
    Segment<T> segment = segment_at(step, unit, index);
    const int pages = segment.num_pages;
    std::copy_n(segment.pages + 2 * pages, kPagesAhead, segment.pages + pages);
    score_segment(segment, queries, num_queries(unit), scores);
  }

  // Numbers the units' partials. Returns how many they are, or 0 if the units should stay whole.
  size_t split(const Step& step, std::vector<Unit>& units) const {
    size_t segments = 0, partials = 0;
    for (Unit& unit : units) {
      unit.first_partial = partials;
      segments += unit.end_segment - unit.first_segment;
      partials += (unit.end_segment - unit.first_segment) * partials_per_segment(unit);
    }
    const bool helps = segments > units.size() &&
                       int(units.size()) < kUnitsPerThread * step.pool.size() &&
                       partials * sizeof(Partial) <= kMostPartialBytes;
    return helps ? partials : 0;
  }
  size_t partial_of(const Unit& unit, int index) const {
    return unit.first_partial + (index - unit.first_segment) * partials_per_segment(unit);
  }

  template <class F>
  static void for_each_segment(Step& step, const std::vector<Unit>& units, F task) {
    std::vector<std::pair<const Unit*, int>> tasks;
    for (const Unit& unit : units) {
      for (int i = unit.first_segment; i < unit.end_segment; ++i) tasks.emplace_back(&unit, i);
    }
    step.pool.for_each(tasks.size(), [&](int t) { task(*tasks[t].first, tasks[t].second); });
  }

  // Folds the results that `of_segment` gives, in order, and writes the unit's output.
  template <class F>
  void merge(const Unit& unit, Tensor out, F of_segment) const {
    thread_local Scratch scratch;
    const size_t size = partials_per_segment(unit);
    Partial* totals = scratch.get<Partial>(size);
    for (size_t i = 0; i < size; i += partial_size) totals[i].clear(padded_dim);
    for (int index = unit.first_segment; index < unit.end_segment; ++index) {
      Partial* partials = of_segment(index);
      for (size_t i = 0; i < size; i += partial_size) totals[i].merge(partials[i], padded_dim);
    }
    for (int i = 0; i < num_queries(unit); ++i) {
      Partial& total = totals[i * partial_size];
      float* to = out.row(unit.first_row + i / heads_per_kv) + offset_in_row(unit, i);
      if (!shape.sinks.empty()) {
        const float above = shape.sinks[offset_in_row(unit, i) / dim] - total.peak;
        const float decay = exp_nonpositive(-std::fabs(above));
        total.weight += above > 0 ? 1 / decay : decay;
      }
      if (log_weights) {
        log_weights->row(unit.first_row + i / heads_per_kv)[offset_in_row(unit, i) / dim] =
            total.peak + std::log(double(total.weight));
      }
      const float inverse = 1 / total.weight;
      for (int d = 0; d < dim; ++d) to[d] = total.sums()[d] * inverse;
    }
  }

  // Calls attend(unit, queries, segment, partials) for every segment, and merges the results.
  template <class F>
  void attend_all(Step& step, std::vector<Unit>& units, Tensor out, F attend) const {
    if (const size_t count = split(step, units)) {
      Partial* partials = step.scratch[0].get<Partial>(count);
      for_each_segment(step, units, [&](const Unit& unit, int index) {
        attend(unit, gather_queries(unit), index, partials + partial_of(unit, index));
      });
      step.pool.for_each(units.size(), [&](int u) {
        merge(units[u], out, [&](int index) { return partials + partial_of(units[u], index); });
      });
      return;
    }
    step.pool.for_each(units.size(), [&](int u) {
      thread_local Scratch scratch;
      Partial* partials = scratch.get<Partial>(partials_per_segment(units[u]));
      const float* queries = gather_queries(units[u]);
      merge(units[u], out, [&](int index) {
        attend(units[u], queries, index, partials);
        return partials;
      });
    });
  }
};

}  // namespace greenroom::ISA
