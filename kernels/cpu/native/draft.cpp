// The ops of drafting heads, which move rows about and compute nothing.
#include "draft.h"

#include "sparse.h"

namespace greenroom::ISA {
namespace {

// Calls fill(r, row) for each row of `out`, and pads what it wrote.
template <class F>
void fill_rows(Step& step, Tensor out, F fill) {
  step.pool.for_each(step.num_rows(out), kRowsPerTask, [&](int r) {
    fill(r, out.row(r));
    std::fill(out.row(r) + out.width, out.row(r + 1), 0.0f);
  });
}

}  // namespace

void Ring::check_slots(const Step& step) const {
  for (const Span& span : step.spans) {
    if (uint32_t(span.slot) >= uint32_t(slots)) throw std::out_of_range("a slot is outside a ring");
  }
}

std::unique_ptr<Op> join_op(std::vector<Tensor> parts, Tensor out) {
  return make_op([=](Step& step) {
    fill_rows(step, out, [&](int r, float* to) {
      for (const Tensor& part : parts) to = std::copy_n(part.row(r), part.width, to);
    });
  });
}

std::unique_ptr<Op> fill_op(std::vector<float> vector, Tensor out) {
  return make_op([=](Step& step) {
    fill_rows(step, out, [&](int, float* to) { std::copy(vector.begin(), vector.end(), to); });
  });
}

std::unique_ptr<Op> spread_op(Tensor x, std::vector<int> columns, Tensor out) {
  for (const int column : columns) {
    if (uint32_t(column) >= uint32_t(out.width))
      throw std::out_of_range("a column is outside a row");
  }
  return make_op([=](Step& step) {
    fill_rows(step, out, [&](int r, float* to) {
      std::fill_n(to, out.width, -kInfinity);
      const float* from = x.row(r);
      for (const int column : columns) to[column] = *from++;
    });
  });
}

// No row attends, so there are neither queries nor results.
std::unique_ptr<Op> write_op(Tensor k, Tensor v, Tensor rotation, AttentionShape shape,
                             Store cache) {
  return writing_attention_op({Tensor{}, rotation, shape, cache}, k, v, Part::kNothing, Tensor{});
}

std::unique_ptr<Op> remember_op(Ring ring, Tensor x) {
  return make_op([=](Step& step) {
    ring.check_slots(step);
    step.pool.for_each(step.rows.size(), kRowsPerTask, [&](int r) {
      const auto& [span, position] = step.rows[r];
      if (span->start + span->count - position > ring.length) return;  // a later row has its place
      std::copy_n(x.row(r), ring.width, ring.row(*span, position));
    });
  });
}

std::unique_ptr<Op> recall_op(Ring ring, int offset, std::optional<Tensor> own, Tensor out) {
  return make_op([=](Step& step) {
    ring.check_slots(step);
    fill_rows(step, out, [&](int r, float* to) {
      const Span& span = *step.rows[r].span;
      const int position = step.rows[r].position + offset;
      if (own && span.start <= position && position < span.start + span.count) {
        std::copy_n(own->row(r + offset), ring.width, to);
      } else if (position >= std::max(0, span.first_remembered)) {
        std::copy_n(ring.row(span, position), ring.width, to);
      } else {
        std::fill_n(to, ring.width, 0.0f);
      }
    });
  });
}

}  // namespace greenroom::ISA
