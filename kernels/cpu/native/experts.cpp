// Routed experts. Rows are grouped by expert, so each expert's weights are read once a step.
#include <algorithm>
#include <numeric>

#include "floats.h"
#include "ops.h"

namespace greenroom::ISA {
namespace {

// One row's use of one expert. `slot` is its place among all uses, ordered by expert.
struct Choice {
  int expert;
  float weight;
  int slot;
};

// The rows of one expert: slots first .. first + count.
struct Batch {
  const Expert* expert;
  int first, count;
};

class ExpertsOp : public Op {
 public:
  ExpertsOp(Tensor x, Tensor router_logits, std::vector<Expert> experts, int top_k, Tensor residual,
            float scale, Tensor out)
      : x_(x),
        logits_(router_logits),
        residual_(residual),
        out_(out),
        experts_(std::move(experts)),
        top_k_(top_k),
        scale_(scale) {}

  void run(Step& step) const override {
    const int rows = step.num_rows(x_), slots = rows * top_k_;
    if (rows == 0) return;
    std::vector<Choice> choices(slots);
    step.pool.for_each(rows, kRowsPerTask,
                       [&](int r) { route(logits_.row(r), &choices[r * top_k_]); });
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
      multiply(batch.expert->gate, batch, prepared, hidden, panel, false);
      multiply(batch.expert->up, batch, prepared, hidden, panel, true);
    });

    prepared = step.scratch[0].get<std::byte>(slots * shape.down.input_row_bytes());
    step.pool.for_each(slots, 2 * kRowsPerTask, [&](int slot) {
      shape.down.format->prepare(hidden.row(slot), shape.down.groups(),
                                 prepared + slot * shape.down.input_row_bytes());
    });
    for_each_panel(step, batches, shape.down, [&](const Batch& batch, int panel) {
      multiply(batch.expert->down, batch, prepared, results, panel, false);
    });

    step.pool.for_each(rows, kRowsPerTask,
                       [&](int r) { combine(r, &choices[r * top_k_], results); });
  }

 private:
  static Tensor temporary(Scratch& scratch, size_t rows, int width) {
    return {scratch.get<float>(rows * round_up(width, kGroup)), width, false};
  }

  // Picks the best experts, ties to the lowest, and leaves them in expert order.
  void route(const float* logits, Choice* chosen) const {
    const auto score = [&](int e) { return std::isnan(logits[e]) ? -kInfinity : logits[e]; };
    thread_local std::vector<int> order;
    order.resize(experts_.size());
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + top_k_, order.end(), [&](int a, int b) {
      return score(a) > score(b) || (score(a) == score(b) && a < b);
    });
    const float best = score(order[0]);
    std::sort(order.begin(), order.begin() + top_k_);
    float total = 0;
    for (int i = 0; i < top_k_; ++i) {
      chosen[i] = {order[i], exp_nonpositive(score(order[i]) - best), 0};
      total += chosen[i].weight;
    }
    for (int i = 0; i < top_k_; ++i) chosen[i].weight /= total;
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
                       const Tensor& out, int panel, bool gated) {
    const std::byte* input = prepared + batch.first * matrix.input_row_bytes();
    matrix.format->multiply(
        {&matrix, input, batch.count, out.row(batch.first), out.stride(), nullptr, 1, gated},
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
  int top_k_;
  float scale_;
};

}  // namespace

std::unique_ptr<Op> experts_op(Tensor x, Tensor router_logits, std::vector<Expert> experts,
                               int top_k, Tensor residual, float scale, Tensor out) {
  return std::make_unique<ExpertsOp>(x, router_logits, std::move(experts), top_k, residual, scale,
                                     out);
}

}  // namespace greenroom::ISA
