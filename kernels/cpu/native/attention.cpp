// Paged attention, with RoPE and the cache write. Prefill and decode are the same code.
#include "paged.h"
#include "parallel.h"
#include "tiles.h"

namespace greenroom::ISA {
namespace {

template <class T>
class AttentionOp : public Op {
 public:
  AttentionOp(Attended layer, Tensor k, Tensor v, Part part, Tensor out)
      : layer_(layer), k_(k), v_(v), out_(out), part_(part) {}

  void run(Step& step) const override {
    layer_.cache.check_tables(step);
    // Every row is written before any is read: a span may attend to blocks that another span
    // of this same step fills.
    step.pool.for_each(step.rows.size(), kRowsPerTask, [&](int r) {
      layer_.write_row(step.rows[r], r, k_.row(r), v_.row(r));
      std::fill(out_.row(r) + out_.width, out_.row(r + 1), 0.0f);
    });
    std::vector<Unit> units = layer_.plan(step, part_);
    layer_.attend_all(step, units, out_, [&](const auto&... task) { attend(step, task...); });
  }

 private:
  void attend(const Step& step, const Unit& unit, const float* queries, int index,
              Partial* partials) const {
    const Span& span = *step.rows[unit.first_row].span;
    const int position = step.rows[unit.first_row].position;
    const Segment<T> segment = layer_.segment_at(step, unit, index);
    for_each_tile<kQueryTileRows>(layer_.num_queries(unit), [&](auto height, int first) {
      Visible visible[height.value];
      for (int i = 0; i < height; ++i) {
        const int own = position + (first + i) / layer_.heads_per_kv;
        visible[i] = {std::clamp(layer_.first_visible(span, own) - index * kSegment, 0, kSegment),
                      std::clamp(layer_.end_visible(span, own) - index * kSegment, 0, kSegment)};
      }
      segment.template attend<height.value>(queries + first * layer_.dim, visible,
                                            partials + first * layer_.partial_size);
    });
  }

  Paged<T> layer_;
  Tensor k_, v_, out_;
  Part part_;
};

}  // namespace

// It is here so that the inner loops are compiled once.
template <class T>
void attend_alike(const Segment<T>& segment, const float* queries, int count, int end,
                  Partial* partials) {
  Visible visible[kQueryTileRows];
  std::fill_n(visible, kQueryTileRows, Visible{0, end});
  for_each_tile<kQueryTileRows>(count, [&](auto height, int first) {
    segment.template attend<height.value>(queries + first * segment.dim, visible,
                                          partials + first * Partial::size(segment.padded_dim));
  });
}
template void attend_alike(const Segment<float>&, const float*, int, int, Partial*);
template void attend_alike(const Segment<Half>&, const float*, int, int, Partial*);
template void attend_alike(const Segment<BFloat>&, const float*, int, int, Partial*);
template void attend_alike(const Segment<Float8>&, const float*, int, int, Partial*);
template void attend_alike(const Segment<int8_t>&, const float*, int, int, Partial*);

std::unique_ptr<Op> writing_attention_op(Attended layer, Tensor k, Tensor v, Part part,
                                         Tensor out) {
  return layer.cache.make<AttentionOp>(layer, k, v, part, out);
}

std::unique_ptr<Op> attention_op(Tensor q, Tensor k, Tensor v, Tensor rotation,
                                 AttentionShape shape, Store cache, Tensor out) {
  return writing_attention_op({q, rotation, shape, cache}, k, v, Part::kAll, out);
}

std::unique_ptr<Op> stripe_attention_op(Tensor q, Tensor k, Tensor v, Tensor rotation,
                                        AttentionShape shape, Store cache, Tensor out,
                                        Tensor log_weights) {
  return writing_attention_op({q, rotation, shape, cache, log_weights}, k, v, Part::kAll, out);
}

}  // namespace greenroom::ISA
