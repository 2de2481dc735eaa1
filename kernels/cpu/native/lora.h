// Products to which each row's own LoRA adapter adds. kernels/lora_ops.py says what they compute.
#pragma once

#include "ops.h"

namespace greenroom::ISA {

constexpr int kRankStep = 4;  // ranks are padded with zeros to a multiple of this

// Each slot's A and B for one matrix. A slot has room for `max_rank`, and fills the start of it.
struct Deltas {
  const int32_t* ranks;  // by slot. 0 where its adapter leaves this matrix alone
  const float* a;        // [slot][rank][inputs, padded like a row]
  const float* b;        // [slot][panel][rank][32 columns]
  int slots, max_rank, outputs, inputs;

  size_t a_floats() const { return size_t(max_rank) * round_up(inputs, kGroup); }
  size_t b_floats() const { return size_t(max_rank) * round_up(outputs, kPanel); }
};

// As linear_op, with any deltas for each projection. A gated pair needs `spare`, as wide as `out`.
std::unique_ptr<Op> adapted_linear_op(Tensor x, std::optional<Norm> norm,
                                      std::vector<Projection> projections,
                                      std::vector<std::optional<Deltas>> deltas,
                                      std::optional<Tensor> residual, float scale,
                                      std::optional<Tensor> spare);

}  // namespace greenroom::ISA
