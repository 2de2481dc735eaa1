// Attention to the chosen runs alone. They are laid end to end and cut into segments as a whole
// sequence is, so choosing every run gives the bits of dense attention.
#include "paged.h"

namespace greenroom::ISA {
namespace {

constexpr int kShortRun = 4;  // the only length that is not a whole number of pages

template <class T>
class SelectedAttentionOp : public Op {
 public:
  SelectedAttentionOp(Attended layer, RunSelection selection, Part part, Reads* reads, Tensor out)
      : layer_(layer), selection_(selection), part_(part), reads_(reads), out_(out) {}

  void run(Step& step) const override {
    std::vector<Unit> units = layer_.plan(step, part_, 1);  // each row has its own runs
    for (Unit& unit : units) {
      const int tokens = num_tokens(step, unit);
      unit.end_segment = ceil_div(tokens, kSegment);
      reads_->visible += step.rows[unit.first_row].position + 1;
      reads_->read += tokens;
    }
    layer_.attend_all(step, units, out_, [&](const auto&... task) { attend(step, task...); });
  }

 private:
  // Only the last run can reach past the row.
  int num_tokens(const Step& step, const Unit& unit) const {
    const int32_t* chosen = selection_.of(unit.first_row, unit.kv_head);
    const int count = chosen[0], run = selection_.run;
    const int left = step.rows[unit.first_row].position + 1 - chosen[count] * run;
    return (count - 1) * run + std::min(run, left);
  }

  void attend(const Step& step, const Unit& unit, const float* queries, int index,
              Partial* partials) const {
    thread_local Scratch scratch;
    const Span& span = *step.rows[unit.first_row].span;
    const int32_t* runs = selection_.of(unit.first_row, unit.kv_head) + 1;
    const int run = selection_.run, tokens = num_tokens(step, unit), first = index * kSegment;
    const int end = std::min(kSegment, tokens - first), pages = ceil_div(end, kPage);
    const auto position_of = [&](int token) { return runs[token / run] * run + token % run; };
    T* gathered = scratch.get<T>(kSegmentPages * 2 * layer_.values_offset);

    const Segment<T> segment = layer_.segment_of(pages, [&](int p) -> const T* {
      const int begin = std::min(first + p * kPage, tokens - 1);
      const int last = std::min(begin + kPage, tokens) - 1, position = position_of(begin);
      const bool is_one_page =
          position % kPage == 0 && position_of(last) - position == last - begin;
      if (is_one_page || p >= pages) return layer_.keys_of(span, position / kPage, unit.kv_head);
      T* page = gathered + p * 2 * layer_.values_offset;
      for (int token = begin; token <= last; token += kShortRun) {
        const int from = position_of(token);
        copy_run(layer_.keys_of(span, from / kPage, unit.kv_head), from % kPage, page,
                 token - begin);
      }
      return page;
    });
    attend_alike(segment, queries, layer_.heads_per_kv, end, partials);
  }

  void copy_run(const T* from, int from_lane, T* to, int to_lane) const {
    const size_t values = layer_.values_offset, width = layer_.padded_dim;
    for (int d = 0; d < layer_.dim; ++d) {
      std::memcpy(to + d * kPage + to_lane, from + d * kPage + from_lane, kShortRun * sizeof(T));
    }
    std::copy_n(from + values + from_lane * width, kShortRun * width,
                to + values + to_lane * width);
    if constexpr (std::is_same_v<T, int8_t>) {
      for (const size_t scales : {kPage * width, values + kPage * width}) {
        std::memcpy(to + scales + to_lane * sizeof(float),
                    from + scales + from_lane * sizeof(float), kShortRun * sizeof(float));
      }
    }
  }

  Paged<T> layer_;
  RunSelection selection_;
  Part part_;
  Reads* reads_;
  Tensor out_;
};

}  // namespace

std::unique_ptr<Op> attend_to_runs_op(Attended layer, RunSelection selection, Part part,
                                      Reads* reads, Tensor out) {
  if (selection.run != kShortRun && selection.run % kPage) {
    throw std::invalid_argument("a run must be 4 tokens, or whole pages");
  }
  return layer.cache.make<SelectedAttentionOp>(layer, selection, part, reads, out);
}

}  // namespace greenroom::ISA
