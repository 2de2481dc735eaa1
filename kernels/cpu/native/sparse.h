// The parts of attention that reads only some of the cache. kernels/sparse_ops.py defines the
// whole.
//
// A run is some consecutive tokens, at an absolute position. One op chooses runs, and another
// attends to them. Both need the step's keys in the cache, so `writing_attention_op` comes first.
#pragma once

#include "ops.h"

namespace greenroom::ISA {

enum class Part { kNothing, kPrompt, kAnswer, kAll };  // of a sequence

// A layer's queries, and the keys and values that they may see.
struct Attended {
  Tensor q, rotation;
  AttentionShape shape;
  Store cache;
  std::optional<Tensor> log_weights = {};  // an output, for a stripe
};

// For each row and KV head: a count, and then that many runs in ascending order.
struct RunSelection {
  Tensor tensor;
  int run, most;

  int32_t* of(int row, int kv_head) const {
    return reinterpret_cast<int32_t*>(tensor.row(row)) + kv_head * (1 + most);
  }

  // Takes the indices of the best scores. Ties go to the lowest.
  int32_t* choose(int row, int kv_head, const float* scores, int count) const;
};

// RocketKV's first stage. For each slot and KV head, `memory` has `pages` votes and then `shelves`.
struct Eviction {
  int32_t* memory;
  int slots, pages, shelves, budget;
};

// Tokens that queries could see, and those of them whose values were read.
struct Reads {
  int64_t visible, read;
};

// `attention_op`, but only rows in this part attend.
std::unique_ptr<Op> writing_attention_op(Attended layer, Tensor k, Tensor v, Part part, Tensor out);
std::unique_ptr<Op> attend_to_runs_op(Attended layer, RunSelection selection, Part part,
                                      Reads* reads, Tensor out);
std::unique_ptr<Op> skipping_attention_op(Attended layer, float threshold, Reads* reads,
                                          Tensor out);

// The cache of `index` has keys alone: a block is [page][dimension][16 tokens].
std::unique_ptr<Op> select_by_index_op(Attended index, Tensor k, int local, RunSelection selection);
// A block of `bounds` is [shelf][kv head][minima, maxima][dimension][16 runs].
std::unique_ptr<Op> select_by_bounds_op(Attended layer, Store bounds,
                                        std::optional<Eviction> eviction, RunSelection selection);

}  // namespace greenroom::ISA
