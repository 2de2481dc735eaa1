// The recordable ops. kernels/ops.py says what each one computes.
#pragma once

#include <optional>

#include "cache.h"
#include "step.h"

namespace greenroom::ISA {

// RMSNorm over each run of `width` values. The weight is padded like a row.
struct Norm {
  const float* weight;
  int width;
  float epsilon;

  void apply(const float* from, int count, float* to) const;
};

struct AttentionShape {
  int heads, kv_heads, head_dim;
  int window;  // 0 for none
  float scale;
  std::vector<float> sinks;  // one for each head, or none
  int first_key = 0;
  bool sees_ahead = false, is_anchored = false;
};

struct Expert {
  Matrix gate, up, down;
};

struct Routing {
  enum Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };
  int top_k;
  bool normalized;
  Scoring scoring = kSoftmax;
  std::vector<float> bias = {};  // one for each expert, or none
  int groups = 1, top_groups = 1;
};

// Each projection writes `out`. A gated one multiplies into what the one before it wrote there.
struct Projection {
  Matrix matrix;
  Tensor out;
  std::optional<Gating> gating;
  Activation activation = Activation::kNone;
};

enum class Pooling { kFirst, kLast, kMean, kMax };

std::unique_ptr<Op> embed_op(Matrix table, float scale, Tensor out);
std::unique_ptr<Op> rotation_op(std::vector<float> frequencies, float scale, Tensor out);
std::unique_ptr<Op> norm_op(Tensor x, Norm norm, Tensor out);
std::unique_ptr<Op> add_op(Tensor x, Tensor y, Tensor out);
std::unique_ptr<Op> gated_op(Tensor x, Tensor gate, bool is_silu, Tensor out);
std::unique_ptr<Op> output_rows_op(Tensor x, Tensor out);
std::unique_ptr<Op> linear_op(Tensor x, std::optional<Norm> norm,
                              std::vector<Projection> projections, std::optional<Tensor> residual,
                              float scale);
// A block of `cache` is [page][kv head]: keys [dimension][16 tokens], then values [16
// tokens][dimension]. In kInt8, each of the two is followed by its 16 scales.
std::unique_ptr<Op> attention_op(Tensor q, Tensor k, Tensor v, Tensor rotation,
                                 AttentionShape shape, Store cache, Tensor out);
std::unique_ptr<Op> experts_op(Tensor x, Tensor router_logits, std::vector<Expert> experts,
                               Routing routing, Gating gating, std::optional<Tensor> residual,
                               float scale, Tensor out);

// For encoders, whose spans are whole sequences with one output row each.
std::unique_ptr<Op> embed_places_op(Tensor x, Matrix positions, int first_position, Matrix segments,
                                    Tensor out);
std::unique_ptr<Op> layer_norm_op(Tensor x, const float* weight, const float* bias, float epsilon,
                                  Tensor out);
std::unique_ptr<Op> bidirectional_attention_op(Tensor q, Tensor k, Tensor v, int heads, float scale,
                                               Tensor out);
std::unique_ptr<Op> pool_op(Tensor x, Pooling pooling, Tensor out);

// An op from a function of the step, for those that need no state beyond their arguments.
template <class F>
std::unique_ptr<Op> make_op(F function) {
  struct FunctionOp : Op {
    F function;
    explicit FunctionOp(F f) : function(std::move(f)) {}
    void run(Step& step) const override { function(step); }
  };
  return std::make_unique<FunctionOp>(std::move(function));
}

}  // namespace greenroom::ISA
