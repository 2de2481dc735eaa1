// Skip-softmax: every key is scored, but a page far below a query's running peak gets no weight.
//
// Each query decides for itself. A page that a whole tile of them skips costs no exponentials,
// and its values are not read.
#include <atomic>

#include "paged.h"
#include "tiles.h"

namespace greenroom::ISA {

template <class T>
void score_segment(const Segment<T>& segment, const float* queries, int count,
                   SegmentScores* scores) {
  for_each_tile<kQueryTileRows>(count, [&](auto height, int first) {
    segment.template score_pages<height.value>(queries + first * segment.dim, scores + first);
  });
}
template void score_segment(const Segment<float>&, const float*, int, SegmentScores*);
template void score_segment(const Segment<Half>&, const float*, int, SegmentScores*);
template void score_segment(const Segment<BFloat>&, const float*, int, SegmentScores*);
template void score_segment(const Segment<Float8>&, const float*, int, SegmentScores*);
template void score_segment(const Segment<int8_t>&, const float*, int, SegmentScores*);

namespace {

// Of one query in one segment.
struct alignas(kCacheLine) Peaks {
  float of_page[kSegmentPages];
  float before;  // the highest score in earlier segments

  float so_far() const { return std::max(before, max_lane(load(of_page))); }
};

template <class T>
class SkippingAttentionOp : public Op {
 public:
  SkippingAttentionOp(Attended layer, float threshold, Reads* reads, Tensor out)
      : layer_(layer), threshold_(threshold), reads_(reads), out_(out) {}

  void run(Step& step) const override {
    std::vector<Unit> units = layer_.plan(step, Part::kAll);
    if (const size_t partials = layer_.split(step, units)) return run_split(step, units, partials);
    step.pool.for_each(units.size(), [&](int u) { run_whole(step, units[u]); });
  }

 private:
  void run_whole(const Step& step, const Unit& unit) const {
    thread_local Scratch scratch[3];
    const int count = layer_.num_queries(unit);
    Partial* partials = scratch[0].get<Partial>(layer_.partials_per_segment(unit));
    SegmentScores* scores = scratch[1].get<SegmentScores>(count);
    Peaks* peaks = scratch[2].get<Peaks>(count);
    const float* queries = layer_.gather_queries(unit);
    layer_.merge(unit, out_, [&](int index) {
      for (int i = 0; i < count; ++i) peaks[i].before = index ? peaks[i].so_far() : -kInfinity;
      score(step, unit, queries, index, scores, peaks);
      mix(step, unit, index, scores, peaks, partials);
      return partials;
    });
  }

  // A segment needs the peaks of all before it, so all are scored first.
  void run_split(Step& step, const std::vector<Unit>& units, size_t num_partials) const {
    Partial* partials = step.scratch[0].get<Partial>(num_partials);
    SegmentScores* scores = step.scratch[1].get<SegmentScores>(num_partials / layer_.partial_size);
    Peaks* peaks = step.scratch[2].get<Peaks>(num_partials / layer_.partial_size);
    const auto at = [&](const Unit& unit, int index) {
      return layer_.partial_of(unit, index) / layer_.partial_size;
    };
    layer_.for_each_segment(step, units, [&](const Unit& unit, int index) {
      const size_t first = at(unit, index);
      score(step, unit, layer_.gather_queries(unit), index, scores + first, peaks + first);
    });
    for (const Unit& unit : units) {
      Peaks* own = peaks + at(unit, 0);
      for (int i = 0, count = layer_.num_queries(unit); i < count * unit.end_segment; ++i) {
        own[i].before = i < count ? -kInfinity : own[i - count].so_far();
      }
    }
    layer_.for_each_segment(step, units, [&](const Unit& unit, int index) {
      const size_t first = at(unit, index);
      mix(step, unit, index, scores + first, peaks + first, partials + first * layer_.partial_size);
    });
    step.pool.for_each(units.size(), [&](int u) {
      layer_.merge(units[u], out_,
                   [&](int index) { return partials + layer_.partial_of(units[u], index); });
    });
  }

  int position_of(const Step& step, const Unit& unit, int query) const {
    return step.rows[unit.first_row].position + query / layer_.heads_per_kv;
  }
  int num_visible(const Step& step, const Unit& unit, int query, int index) const {
    return std::clamp(position_of(step, unit, query) + 1 - index * kSegment, 0, kSegment);
  }

  void score(const Step& step, const Unit& unit, const float* queries, int index,
             SegmentScores* scores, Peaks* peaks) const {
    layer_.score(step, unit, queries, index, scores);
    for (int i = 0; i < layer_.num_queries(unit); ++i) {
      std::fill(scores[i] + num_visible(step, unit, i, index), std::end(scores[i]), -kInfinity);
      for (int p = 0; p < kSegmentPages; ++p) {
        peaks[i].of_page[p] = max_lane(load(scores[i] + p * kPage));
      }
    }
  }

  // Bit p is set if the query keeps page p.
  uint32_t kept_pages(const Peaks& peaks, int position, int visible) const {
    float running[kSegmentPages], peak = peaks.before;
    for (int p = 0; p < kSegmentPages; ++p) running[p] = peak = std::max(peak, peaks.of_page[p]);
    const Floats least = splat(std::min(1.0f, threshold_ / float(position + 1)));
    const Floats shares = exp_nonpositive(load(peaks.of_page) - load(running));
    return lanes_at_least(shares, least) & ((1u << ceil_div(visible, kPage)) - 1);
  }

  // The pages that a tile keeps close ranks, which changes no sum: the others would add zeros.
  void mix(const Step& step, const Unit& unit, int index, SegmentScores* scores, const Peaks* peaks,
           Partial* partials) const {
    const Segment<T> whole = layer_.segment_at(step, unit, index);
    Reads reads{};
    for_each_tile<kQueryTileRows>(layer_.num_queries(unit), [&](auto height, int first) {
      uint32_t own[height.value], any = 0;
      for (int i = 0; i < height; ++i) {
        any |= own[i] = kept_pages(peaks[first + i], position_of(step, unit, first + i),
                                   num_visible(step, unit, first + i, index));
      }
      const int visible = num_visible(step, unit, first + height - 1, index);
      Segment<T> kept = whole;
      kept.num_pages = std::popcount(any);
      int count = 0, end = 0;
      for (; any; any &= any - 1, ++count) {
        const int page = std::countr_zero(any);
        kept.pages[kept.num_pages + count] = whole.pages[whole.num_pages + page];
        end = count * kPage + std::min(kPage, visible - page * kPage);
        for (int i = 0; i < height; ++i) {
          float* row = scores[first + i];
          store(row + count * kPage,
                own[i] >> page & 1 ? load(row + page * kPage) : splat(-kInfinity));
        }
      }
      std::fill_n(kept.pages + 2 * count, kPagesAhead, whole.pages[0]);
      kept.template mix_scores<height.value>(scores + first, end,
                                             partials + first * layer_.partial_size);
      reads.visible += visible;
      reads.read += end;
    });
    std::atomic_ref(reads_->visible).fetch_add(reads.visible, std::memory_order_relaxed);
    std::atomic_ref(reads_->read).fetch_add(reads.read, std::memory_order_relaxed);
  }

  Paged<T> layer_;
  float threshold_;
  Reads* reads_;
  Tensor out_;
};

}  // namespace

std::unique_ptr<Op> skipping_attention_op(Attended layer, float threshold, Reads* reads,
                                          Tensor out) {
  return layer.cache.make<SkippingAttentionOp>(layer, threshold, reads, out);
}

}  // namespace greenroom::ISA
