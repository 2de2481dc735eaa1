// The ops that keep a state. kernels/recurrent_ops.py says what they compute, and spec/recurrent.py
// what a block holds.
#pragma once

#include "ops.h"

namespace greenroom::ISA {

// Where each part of a token's update begins, after its keys.
struct Update {
  int values, decays, strengths, queries, end;
};

struct Recurrence {
  int key_heads, heads, key_dim, value_dim;
  bool decays_by_channel;
  Update update;
  int most_guesses;
  float unit_epsilon;
  std::vector<float> rates, time_bias, skip;
};

// A block of `cache` is a ring of `ring_size` inputs.
std::unique_ptr<Op> convolve_op(Tensor x, std::vector<float> kernel, Store cache, int ring_size,
                                std::vector<Tensor> parts);
// The inputs are q, k, v and time, and for the delta rule beta.
std::unique_ptr<Op> recur_op(std::vector<Tensor> inputs, Recurrence recurrence, Store cache,
                             Tensor out);

}  // namespace greenroom::ISA
