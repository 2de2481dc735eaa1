// The parts of ops that are spread over processes. kernels/parallel_ops.py defines the wholes.
#pragma once

#include "ops.h"

namespace greenroom::ISA {

std::unique_ptr<Op> clear_op(Tensor x);
std::unique_ptr<Op> embed_part_op(Matrix table, int first_token, float scale, Tensor out);
std::unique_ptr<Op> stripe_attention_op(Tensor q, Tensor k, Tensor v, Tensor rotation,
                                        AttentionShape shape, Store cache, Tensor out,
                                        Tensor log_weights);

// A row of `choices` is its experts, and then their weights.
std::unique_ptr<Op> route_op(Tensor router_logits, Routing routing, Tensor choices);
// A row of `results` is one padded row for each choice.
std::unique_ptr<Op> mix_experts_op(Tensor results, Tensor choices, std::optional<Tensor> residual,
                                   float scale, Tensor out);
// `chosen` has `top_k` experts for each row of x, where -1 is none.
void run_experts(Step& step, Tensor x, std::span<const int32_t> chosen, int top_k,
                 const std::vector<Expert>& experts, const Gating& gating, Tensor results);

}  // namespace greenroom::ISA
