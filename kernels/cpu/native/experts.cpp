// Routed experts. Rows are grouped by expert, so each expert's weights are read once a step.
//
// The three stages, routing, computing and mixing, are one op where the experts are at hand. They
// are the same code when the middle one runs in another process.
#include <algorithm>
#include <numeric>

#include "parallel.h"
#include "routing.h"

namespace greenroom::ISA {
namespace {

// The rows of one expert: slots first .. first + count.
struct Batch {
  const Expert* expert;
  int first, count;
};

Tensor temporary(Scratch& scratch, size_t rows, int width) {
  return {scratch.get<float>(rows * round_up(width, kGroup)), width, false};
}

std::vector<Batch> group_by_expert(const std::vector<Expert>& experts,
                                   std::vector<Choice>& choices) {
  std::vector<int> counts(experts.size()), firsts(experts.size());
  for (Choice& choice : choices) {
    if (choice.expert >= 0) choice.slot = counts[choice.expert]++;
  }
  std::exclusive_scan(counts.begin(), counts.end(), firsts.begin(), 0);
  for (Choice& choice : choices) {
    if (choice.expert >= 0) choice.slot += firsts[choice.expert];
  }
  std::vector<Batch> batches;
  for (size_t e = 0; e < experts.size(); ++e) {
    if (counts[e] > 0) batches.push_back({&experts[e], firsts[e], counts[e]});
  }
  return batches;
}

template <class F>
void for_each_panel(Step& step, const std::vector<Batch>& batches, const Matrix& shape, F f) {
  const int panels = shape.panels();
  step.pool.for_each(batches.size() * panels, [&](int t) { f(batches[t / panels], t % panels); });
}

void multiply(const Matrix& matrix, const Batch& batch, const std::byte* prepared,
              const Tensor& out, int panel, const Gating* gating) {
  const std::byte* input = prepared + batch.first * matrix.input_row_bytes();
  matrix.format->multiply(
      {&matrix, input, batch.count, out.row(batch.first), out.stride(), nullptr, 1, gating}, panel);
}

// Gives each choice its slot, and fills that row of `results`.
void compute(Step& step, const Tensor& x, std::vector<Choice>& choices, int top_k,
             const std::vector<Expert>& experts, const Gating& gating, const Tensor& results) {
  const std::vector<Batch> batches = group_by_expert(experts, choices);
  if (batches.empty()) return;
  const int slots = batches.back().first + batches.back().count;
  const Expert& shape = experts[0];
  const Tensor hidden = temporary(step.scratch[1], slots, shape.gate.outputs);

  const size_t row_bytes = shape.gate.input_row_bytes();
  std::byte* prepared = step.scratch[0].get<std::byte>(slots * row_bytes);
  step.pool.for_each(choices.size() / top_k, kRowsPerTask, [&](int r) {
    const std::byte* first = nullptr;
    for (const Choice& choice : std::span(choices).subspan(r * top_k, top_k)) {
      if (choice.expert < 0) continue;
      std::byte* own = prepared + choice.slot * row_bytes;
      if (first) {
        std::copy_n(first, row_bytes, own);
      } else {
        shape.gate.format->prepare(x.row(r), shape.gate.groups(), own);
        first = own;
      }
    }
  });
  for_each_panel(step, batches, shape.gate, [&](const Batch& batch, int panel) {
    multiply(batch.expert->gate, batch, prepared, hidden, panel, nullptr);
    multiply(batch.expert->up, batch, prepared, hidden, panel, &gating);
  });

  prepared = step.scratch[0].get<std::byte>(slots * shape.down.input_row_bytes());
  step.pool.for_each(slots, 2 * kRowsPerTask, [&](int slot) {
    shape.down.format->prepare(hidden.row(slot), shape.down.groups(),
                               prepared + slot * shape.down.input_row_bytes());
  });
  for_each_panel(step, batches, shape.down, [&](const Batch& batch, int panel) {
    multiply(batch.expert->down, batch, prepared, results, panel, nullptr);
  });
}

void mix(std::span<const Choice> chosen, const Tensor& results, const float* residual, float scale,
         float* out) {
  for (size_t c = 0; c < results.stride(); c += kLanes) {
    Floats sum = splat(0.0f);
    for (const Choice& choice : chosen) {
      sum = fma(load(results.row(choice.slot) + c), splat(choice.weight), sum);
    }
    store(out + c, fma(sum, splat(scale), residual ? load(residual + c) : splat(0.0f)));
  }
}

}  // namespace

std::unique_ptr<Op> experts_op(Tensor x, Tensor router_logits, std::vector<Expert> experts,
                               Routing routing, Gating gating, std::optional<Tensor> residual,
                               float scale, Tensor out) {
  return make_op([=](Step& step) {
    const int rows = step.num_rows(x), top_k = routing.top_k;
    if (rows == 0) return;
    std::vector<Choice> choices(rows * top_k);
    step.pool.for_each(rows, kRowsPerTask, [&](int r) {
      route(routing, router_logits.row(r), router_logits.width, &choices[r * top_k]);
    });
    const Tensor results = temporary(step.scratch[2], choices.size(), out.width);
    compute(step, x, choices, top_k, experts, gating, results);
    step.pool.for_each(rows, kRowsPerTask, [&](int r) {
      mix(std::span(choices).subspan(r * top_k, top_k), results,
          residual ? residual->row(r) : nullptr, scale, out.row(r));
    });
  });
}

std::unique_ptr<Op> route_op(Tensor router_logits, Routing routing, Tensor choices) {
  return make_op([=](Step& step) {
    step.pool.for_each(step.num_rows(choices), kRowsPerTask, [&](int r) {
      thread_local Scratch scratch;
      Choice* chosen = scratch.get<Choice>(routing.top_k);
      route(routing, router_logits.row(r), router_logits.width, chosen);
      for (int i = 0; i < routing.top_k; ++i) {
        choices.row(r)[i] = chosen[i].expert;
        choices.row(r)[routing.top_k + i] = chosen[i].weight;
      }
    });
  });
}

void run_experts(Step& step, Tensor x, std::span<const int32_t> chosen, int top_k,
                 const std::vector<Expert>& experts, const Gating& gating, Tensor results) {
  std::vector<Choice> choices;
  for (const int expert : chosen) choices.push_back({expert, 0, 0});
  compute(step, x, choices, top_k, experts, gating, results);
}

std::unique_ptr<Op> mix_experts_op(Tensor results, Tensor choices, std::optional<Tensor> residual,
                                   float scale, Tensor out) {
  return make_op([=](Step& step) {
    const size_t top_k = choices.width / 2;
    step.pool.for_each(step.num_rows(out), kRowsPerTask, [&](int r) {
      thread_local Scratch scratch;
      Choice* chosen = scratch.get<Choice>(top_k);
      for (size_t i = 0; i < top_k; ++i) chosen[i] = {0, choices.row(r)[top_k + i], int(i)};
      mix({chosen, top_k}, {results.row(r), out.width, false},
          residual ? residual->row(r) : nullptr, scale, out.row(r));
    });
  });
}

}  // namespace greenroom::ISA
