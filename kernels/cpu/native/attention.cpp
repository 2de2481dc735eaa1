// Paged attention, with RoPE and the cache write. Prefill and decode are the same code.
#include <stdexcept>

#include "ops.h"
#include "segment.h"
#include "tiles.h"

namespace greenroom::ISA {
namespace {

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

template <class T>
class AttentionOp : public Op {
 public:
  AttentionOp(Tensor q, Tensor k, Tensor v, Tensor rotation, AttentionShape shape, Store cache,
              Tensor out)
      : q_(q),
        k_(k),
        v_(v),
        rotation_(rotation),
        out_(out),
        shape_(shape),
        cache_(cache),
        dim_(shape.head_dim),
        padded_dim_(round_up(dim_, kLanes)),
        heads_per_kv_(shape.heads / shape.kv_heads),
        partial_size_(Partial::size(padded_dim_)) {}

  void run(Step& step) const override {
    cache_.check_tables(step);
    // Every row is written before any is read: a span may attend to blocks that another span
    // of this same step fills.
    step.pool.for_each(step.rows.size(), kRowsPerTask, [&](int r) { write_row(step.rows[r], r); });
    std::vector<Unit> units = plan(step);
    size_t segments = 0, partials = 0;
    for (Unit& unit : units) {
      unit.first_partial = partials;
      segments += unit.end_segment - unit.first_segment;
      partials += (unit.end_segment - unit.first_segment) * partials_per_segment(unit);
    }
    if (segments > units.size() && int(units.size()) < kUnitsPerThread * step.pool.size() &&
        partials * sizeof(Partial) <= kMostPartialBytes) {
      run_by_segment(step, units, step.scratch[0].get<Partial>(partials));
    } else {
      step.pool.for_each(units.size(), [&](int u) { run_whole(step, units[u]); });
    }
  }

 private:
  T* keys_of(const Span& span, int page, int kv_head) const {
    const int pages_per_block = cache_.block_size() / kPage;
    const size_t tile = page % pages_per_block * shape_.kv_heads + kv_head;
    return cache_.in_block<T>(span, page / pages_per_block) +
           tile * 2 * page_length<T>(padded_dim_);
  }
  size_t values_offset() const { return page_length<T>(padded_dim_); }

  // Of the first channels, as many as the rotation is wide, each turns with the one half as many
  // on.
  void rotate(const float* __restrict head, int row, float scale, float* __restrict to) const {
    const int half = rotation_.width / 2;
    const float *cos = rotation_.row(row), *sin = cos + half;
    for (int i = 0; i < half; ++i) {
      to[i] = (head[i] * cos[i] - head[half + i] * sin[i]) * scale;
      to[half + i] = (head[half + i] * cos[i] + head[i] * sin[i]) * scale;
    }
    for (int i = 2 * half; i < dim_; ++i) to[i] = head[i] * scale;
  }

  void write_row(const Row& row, int r) const {
    thread_local Scratch scratch;
    float* channels = scratch.get<float>(padded_dim_);
    const int lane = row.position % kPage;
    for (int head = 0; head < shape_.kv_heads; ++head) {
      T* keys = keys_of(*row.span, row.position / kPage, head);
      rotate(k_.row(r) + head * dim_, r, 1, channels);
      write_token(channels, dim_, keys, lane, lane, kPage);
      std::copy_n(v_.row(r) + head * dim_, dim_, channels);
      write_token(channels, dim_, keys + values_offset(), lane, lane * padded_dim_, 1);
    }
    std::fill(out_.row(r) + out_.width, out_.row(r + 1), 0.0f);
  }

  int first_visible(int position) const {
    return shape_.window ? std::max(0, position + 1 - shape_.window) : 0;
  }

  std::vector<Unit> plan(const Step& step) const {
    const int rows_per_unit = std::max(1, kQueriesPerUnit / heads_per_kv_);
    std::vector<Unit> units;
    for (const Span& span : step.spans) {
      for (int head = 0; head < shape_.kv_heads; ++head) {
        for (int done = 0; done < span.count; done += rows_per_unit) {
          const int rows = std::min(rows_per_unit, span.count - done), position = span.start + done;
          units.push_back({span.first_row + done, rows, head, first_visible(position) / kSegment,
                           ceil_div(position + rows, kSegment)});
        }
      }
    }
    return units;
  }

  int num_queries(const Unit& unit) const { return unit.rows * heads_per_kv_; }
  size_t partials_per_segment(const Unit& unit) const { return num_queries(unit) * partial_size_; }
  size_t offset_in_row(const Unit& unit, int query) const {
    return (unit.kv_head * heads_per_kv_ + query % heads_per_kv_) * dim_;
  }

  const float* gather_queries(const Unit& unit) const {
    thread_local Scratch scratch;
    float* queries = scratch.get<float>(num_queries(unit) * dim_);
    for (int i = 0; i < num_queries(unit); ++i) {
      const int row = unit.first_row + i / heads_per_kv_;
      rotate(q_.row(row) + offset_in_row(unit, i), row, shape_.scale, queries + i * dim_);
    }
    return queries;
  }

  void attend(const Step& step, const Unit& unit, const float* queries, int index,
              Partial* partials) const {
    const auto& [span, position] = step.rows[unit.first_row];
    const int first_page = index * kSegmentPages, last_page = (position + unit.rows - 1) / kPage;
    Segment<T> segment;
    segment.dim = dim_;
    segment.padded_dim = padded_dim_;
    const int pages = segment.num_pages = std::min(kSegmentPages, last_page + 1 - first_page);
    for (int p = 0; p < pages + kPagesAhead; ++p) {
      const T* keys = keys_of(*span, std::min(first_page + p, last_page), unit.kv_head);
      if (p < pages) segment.pages[p] = keys;
      segment.pages[pages + p] = p < pages ? keys + values_offset() : keys;
    }
    std::fill(segment.pages + 2 * pages + kPagesAhead, std::end(segment.pages), segment.pages[0]);

    for_each_tile<kQueryTileRows>(num_queries(unit), [&](auto height, int first) {
      Visible visible[height.value];
      for (int i = 0; i < height; ++i) {
        const int own = position + (first + i) / heads_per_kv_;
        visible[i] = {std::clamp(first_visible(own) - index * kSegment, 0, kSegment),
                      std::clamp(own + 1 - index * kSegment, 0, kSegment)};
      }
      segment.template attend<height.value>(queries + first * dim_, visible,
                                            partials + first * partial_size_);
    });
  }

  // Folds the results that `of_segment` gives, in order, and writes the unit's output.
  template <class F>
  void merge(const Unit& unit, F of_segment) const {
    thread_local Scratch scratch;
    const size_t size = partials_per_segment(unit);
    Partial* totals = scratch.get<Partial>(size);
    for (size_t i = 0; i < size; i += partial_size_) totals[i].clear(padded_dim_);
    for (int index = unit.first_segment; index < unit.end_segment; ++index) {
      Partial* partials = of_segment(index);
      for (size_t i = 0; i < size; i += partial_size_) totals[i].merge(partials[i], padded_dim_);
    }
    for (int i = 0; i < num_queries(unit); ++i) {
      Partial& total = totals[i * partial_size_];
      float* out = out_.row(unit.first_row + i / heads_per_kv_) + offset_in_row(unit, i);
      if (!shape_.sinks.empty()) {
        const float above = shape_.sinks[offset_in_row(unit, i) / dim_] - total.peak;
        const float decay = exp_nonpositive(-std::fabs(above));
        total.weight += above > 0 ? 1 / decay : decay;
      }
      const float inverse = 1 / total.weight;
      for (int d = 0; d < dim_; ++d) out[d] = total.sums()[d] * inverse;
    }
  }

  void run_whole(const Step& step, const Unit& unit) const {
    thread_local Scratch scratch;
    Partial* partials = scratch.get<Partial>(partials_per_segment(unit));
    const float* queries = gather_queries(unit);
    merge(unit, [&](int index) {
      attend(step, unit, queries, index, partials);
      return partials;
    });
  }

  void run_by_segment(Step& step, const std::vector<Unit>& units, Partial* partials) const {
    std::vector<std::pair<const Unit*, int>> tasks;
    for (const Unit& unit : units) {
      for (int i = unit.first_segment; i < unit.end_segment; ++i) tasks.emplace_back(&unit, i);
    }
    const auto place = [&](const Unit& unit, int index) {
      return partials + unit.first_partial +
             (index - unit.first_segment) * partials_per_segment(unit);
    };
    step.pool.for_each(tasks.size(), [&](int t) {
      const auto [unit, index] = tasks[t];
      attend(step, *unit, gather_queries(*unit), index, place(*unit, index));
    });
    step.pool.for_each(units.size(), [&](int u) {
      merge(units[u], [&](int index) { return place(units[u], index); });
    });
  }

  Tensor q_, k_, v_, rotation_, out_;
  AttentionShape shape_;
  Store cache_;
  int dim_, padded_dim_, heads_per_kv_, partial_size_;
};

}  // namespace

std::unique_ptr<Op> attention_op(Tensor q, Tensor k, Tensor v, Tensor rotation,
                                 AttentionShape shape, Store cache, Tensor out) {
  if (cache.block_size() % kPage) throw std::invalid_argument("blocks must hold whole pages");
  return cache.make<AttentionOp>(q, k, v, rotation, shape, cache, out);
}

}  // namespace greenroom::ISA
