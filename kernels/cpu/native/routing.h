// Which experts a row goes to, and with what weights.
#pragma once

#include <numeric>

#include "ops.h"

namespace greenroom::ISA {

// One row's use of one expert. `slot` is its place among all uses, ordered by expert.
struct Choice {
  int expert;
  float weight;
  int slot;
};

// Puts the indices of the `count` highest merits first, in their own order. Ties go to the lowest.
inline const std::vector<int>& choose_best(const float* merits, int size, int count) {
  const auto merit = [&](int i) { return std::isnan(merits[i]) ? -kInfinity : merits[i]; };
  thread_local std::vector<int> order;
  order.resize(size);
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](int a, int b) {
    return merit(a) > merit(b) || (merit(a) == merit(b) && a < b);
  });
  std::sort(order.begin(), order.begin() + count);
  return order;
}

inline void shut_out_weak_groups(const Routing& routing, float* merits, int experts) {
  const int size = experts / routing.groups;
  thread_local std::vector<float> worths;
  worths.resize(routing.groups);
  for (int group = 0; group < routing.groups; ++group) {
    const float* own = merits + group * size;
    const auto& best = choose_best(own, size, 2);
    worths[group] = own[best[0]] + own[best[1]];
  }
  const auto& order = choose_best(worths.data(), routing.groups, routing.top_groups);
  for (int i = routing.top_groups; i < routing.groups; ++i) {
    std::fill_n(merits + order[i] * size, size, -kInfinity);
  }
}

// Leaves the chosen in expert order. `logits` is padded like a row.
inline void route(const Routing& routing, const float* logits, int experts, Choice* chosen) {
  thread_local Scratch scratch;
  const int padded = round_up(experts, kLanes);
  float *scores = scratch.get<float>(2 * padded), *merits = scores + padded;
  const bool is_softmax = routing.scoring == Routing::kSoftmax;
  const float peak = logits[choose_best(logits, experts, 1)[0]];
  for (int e = 0; e < padded; e += kLanes) {
    const Floats v = load(logits + e);
    store(scores + e, is_softmax ? exp_nonpositive(min(splat(0.0f), v - splat(peak)))
                      : routing.scoring == Routing::kSigmoid ? sigmoid(v)
                                                             : softplus(v));
  }
  for (int e = 0; e < experts; ++e) {
    if (routing.scoring == Routing::kSqrtSoftplus) scores[e] = std::sqrt(scores[e]);
    merits[e] = is_softmax ? logits[e] : scores[e] + (routing.bias.empty() ? 0 : routing.bias[e]);
  }
  if (routing.top_groups < routing.groups) shut_out_weak_groups(routing, merits, experts);

  const auto& order = choose_best(merits, experts, routing.top_k);
  float total = 0;
  for (int i = 0; i < routing.top_k; ++i) {
    chosen[i] = {order[i], scores[order[i]], 0};
    total += chosen[i].weight;
  }
  if (!routing.normalized) total = is_softmax ? std::accumulate(scores, scores + experts, 0.0f) : 1;
  for (int i = 0; i < routing.top_k; ++i) chosen[i].weight /= total + 1e-20f;
}

}  // namespace greenroom::ISA
