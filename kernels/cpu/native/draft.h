// The ops of drafting heads. kernels/draft_ops.py says what each one computes.
#pragma once

#include "ops.h"

namespace greenroom::ISA {

// As [slot][position % length][column], with no padding.
struct Ring {
  float* data;
  int slots, length, width;

  float* row(const Span& span, int position) const {
    return data + (size_t(span.slot) * length + position % length) * width;
  }

  // An op must call this before `row`.
  void check_slots(const Step& step) const;
};

std::unique_ptr<Op> join_op(std::vector<Tensor> parts, Tensor out);
std::unique_ptr<Op> fill_op(std::vector<float> vector, Tensor out);
std::unique_ptr<Op> spread_op(Tensor x, std::vector<int> columns, Tensor out);
std::unique_ptr<Op> write_op(Tensor k, Tensor v, Tensor rotation, AttentionShape shape,
                             Store cache);
std::unique_ptr<Op> remember_op(Ring ring, Tensor x);
std::unique_ptr<Op> recall_op(Ring ring, int offset, std::optional<Tensor> own, Tensor out);

}  // namespace greenroom::ISA
