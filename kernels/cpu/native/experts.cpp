// Routed experts. Rows are grouped by expert, so each expert's weights are read once a step.
#include <algorithm>
#include <numeric>

#include "routing.h"

namespace greenroom::ISA {
namespace {

// The rows of one expert: slots first .. first + count.
struct Batch {
  const Expert* expert;
  int first, count;
};

class ExpertsOp : public Op {
 public:
  ExpertsOp(Tensor x, Tensor router_logits, std::vector<Expert> experts, Routing routing,
            Gating gating, Tensor residual, float scale, Tensor out)
      : x_(x),
        logits_(router_logits),
        residual_(residual),
        out_(out),
        experts_(std::move(experts)),
        routing_(routing),
        gating_(gating),
        top_k_(routing.top_k),
        scale_(scale) {}

  void run(Step& step) const override {
    const int rows = step.num_rows(x_), slots = rows * top_k_;
    if (rows == 0) return;
    std::vector<Choice> choices(slots);
    step.pool.for_each(rows, kRowsPerTask, [&](int r) {
      route(routing_, logits_.row(r), logits_.width, &choices[r * top_k_]);
    });
    const std::vector<Batch> batches = group_by_expert(choices);

    const Expert& shape = experts_[0];
    const Tensor hidden = temporary(step.scratch[1], slots, shape.gate.outputs);
    const Tensor results = temporary(step.scratch[2], slots, shape.down.outputs);

    const size_t row_bytes = shape.gate.input_row_bytes();
    std::byte* prepared = step.scratch[0].get<std::byte>(slots * row_bytes);
    step.pool.for_each(rows, kRowsPerTask, [&](int r) {
      const Choice* own = &choices[r * top_k_];
      std::byte* first = prepared + own[0].slot * row_bytes;
      shape.gate.format->prepare(x_.row(r), shape.gate.groups(), first);
      for (int i = 1; i < top_k_; ++i)
        std::copy_n(first, row_bytes, prepared + own[i].slot * row_bytes);
    });
    for_each_panel(step, batches, shape.gate, [&](const Batch& batch, int panel) {
      multiply(batch.expert->gate, batch, prepared, hidden, panel, nullptr);
      multiply(batch.expert->up, batch, prepared, hidden, panel, &gating_);
    });

    prepared = step.scratch[0].get<std::byte>(slots * shape.down.input_row_bytes());
    step.pool.for_each(slots, 2 * kRowsPerTask, [&](int slot) {
      shape.down.format->prepare(hidden.row(slot), shape.down.groups(),
                                 prepared + slot * shape.down.input_row_bytes());
    });
    for_each_panel(step, batches, shape.down, [&](const Batch& batch, int panel) {
      multiply(batch.expert->down, batch, prepared, results, panel, nullptr);
    });

    step.pool.for_each(rows, kRowsPerTask,
                       [&](int r) { combine(r, &choices[r * top_k_], results); });
  }

 private:
  static Tensor temporary(Scratch& scratch, size_t rows, int width) {
    return {scratch.get<float>(rows * round_up(width, kGroup)), width, false};
  }

  std::vector<Batch> group_by_expert(std::vector<Choice>& choices) const {
    std::vector<int> counts(experts_.size()), firsts(experts_.size());
    for (Choice& choice : choices) choice.slot = counts[choice.expert]++;
    std::exclusive_scan(counts.begin(), counts.end(), firsts.begin(), 0);
    for (Choice& choice : choices) choice.slot += firsts[choice.expert];
    std::vector<Batch> batches;
    for (size_t e = 0; e < experts_.size(); ++e) {
      if (counts[e] > 0) batches.push_back({&experts_[e], firsts[e], counts[e]});
    }
    return batches;
  }

  template <class F>
  static void for_each_panel(Step& step, const std::vector<Batch>& batches, const Matrix& shape,
                             F f) {
    const int panels = shape.panels();
    step.pool.for_each(batches.size() * panels, [&](int t) { f(batches[t / panels], t % panels); });
  }

  static void multiply(const Matrix& matrix, const Batch& batch, const std::byte* prepared,
                       const Tensor& out, int panel, const Gating* gating) {
    const std::byte* input = prepared + batch.first * matrix.input_row_bytes();
    matrix.format->multiply(
        {&matrix, input, batch.count, out.row(batch.first), out.stride(), nullptr, 1, gating},
        panel);
  }

  void combine(int r, const Choice* chosen, const Tensor& results) const {
    for (size_t c = 0; c < out_.stride(); c += kLanes) {
      Floats sum = splat(0.0f);
      for (int i = 0; i < top_k_; ++i) {
        sum = fma(load(results.row(chosen[i].slot) + c), splat(chosen[i].weight), sum);
      }
      store(out_.row(r) + c, fma(sum, splat(scale_), load(residual_.row(r) + c)));
    }
  }

  Tensor x_, logits_, residual_, out_;
  std::vector<Expert> experts_;
  Routing routing_;
  Gating gating_;
  int top_k_;
  float scale_;
};

}  // namespace

std::unique_ptr<Op> experts_op(Tensor x, Tensor router_logits, std::vector<Expert> experts,
                               Routing routing, Gating gating, Tensor residual, float scale,
                               Tensor out) {
  return std::make_unique<ExpertsOp>(x, router_logits, std::move(experts), routing, gating,
                                     residual, scale, out);
}

}  // namespace greenroom::ISA
