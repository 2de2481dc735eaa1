// The latent ops. kernels/latent_ops.py says what each one computes.
#pragma once

#include "entries.h"
#include "ops.h"

namespace greenroom::ISA {

struct Turning {
  Tensor rotation;
  int first;
  bool interleaved;

  void apply(int row, bool backwards, float* head) const;
};

struct LatentLayer {
  int heads;
  float scale;
  std::vector<float> sinks;  // one for each head, or none
  std::optional<Entries> recent, lasting;
  int first_key = 0;
  std::optional<Tensor> log_weights = {};  // an output, for a stripe
};

std::unique_ptr<Op> turn_op(Tensor x, int heads, Turning turning, bool backwards, Tensor out);
std::unique_ptr<Op> by_head_op(Tensor x, std::vector<Matrix> matrices, Tensor out);
std::unique_ptr<Op> write_entries_op(Tensor x, std::optional<Norm> norm,
                                     std::optional<Turning> turning, Entries entries);
// A row of a selection holds the bits of int32 indices, as many as fit and the row sees.
std::unique_ptr<Op> select_entries_op(Tensor queries, Tensor weights, Entries entries, Tensor out);
std::unique_ptr<Op> latent_attention_op(Tensor queries, std::optional<Tensor> rest,
                                        std::optional<Tensor> selection, LatentLayer layer,
                                        Tensor out);
std::unique_ptr<Op> group_rotation_op(std::vector<float> frequencies, float scale, int every,
                                      Tensor out);
// Groups overlap if the stores are twice as wide as `out`.
std::unique_ptr<Op> compress_op(Entries values, Entries gates, std::vector<float> bias, int every,
                                Tensor out);
std::unique_ptr<Op> repeat_op(Tensor x, Tensor out);
std::unique_ptr<Op> mixing_op(Tensor logits, int streams, std::vector<float> scales,
                              std::vector<float> biases, float epsilon, int iterations, Tensor out);
std::unique_ptr<Op> read_streams_op(Tensor x, Tensor weights, Tensor out);
std::unique_ptr<Op> write_streams_op(Tensor x, Tensor weights, Tensor branch, Tensor out);
std::unique_ptr<Op> by_token_op(Tensor logits, std::vector<int> table, int each, float shut,
                                Tensor out);

// As many vectors of sums as registers hold.
constexpr int kSumsInRegisters = kParts == 1 ? 12 : kParts == 2 ? 6 : 3;

// sums[r] += a[r * row_step + k * depth_step] * vector k of b, for each k in order. No lane meets
// another, so the cut into tiles changes no bit.
template <int kRows>
INLINE void accumulate(Floats (&sums)[kRows], const float* a, size_t row_step, size_t depth_step,
                       const float* b, int depth) {
  for (int k = 0; k < depth; ++k, a += depth_step, b += kLanes) {
    const Floats vector = load(b);
    UNROLL for (int r = 0; r < kRows; ++r) sums[r] = fma(vector, splat(a[r * row_step]), sums[r]);
  }
}

}  // namespace greenroom::ISA
