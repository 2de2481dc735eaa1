// The plain product runs first, and rows that have an adapter then gain B(A x). Other rows are
// never touched, so they keep the bits that they have without LoRA. A sum of A x goes lane by lane
// in input order, and one of B in rank order, whatever the tile.
#include "lora.h"

#include <algorithm>
#include <stdexcept>

#include "tiles.h"

namespace greenroom::ISA {
namespace {

constexpr int kTileRows = kParts == 1 ? 4 : 1;  // as many as the registers hold sums for
constexpr int kRunRows = 16, kPanelsPerTask = 8;

// hidden[r][0 .. kRankStep] = the next kRankStep rows of A, times x[r].
template <int kRows>
void shrink(const float* const* x, const float* a, size_t stride, float* hidden, size_t rank) {
  Floats sums[kRows][kRankStep];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int k = 0; k < kRankStep; ++k) sums[r][k] = splat(0.0f);
  }
  for (size_t i = 0; i < stride; i += kLanes) {
    UNROLL for (int k = 0; k < kRankStep; ++k) {
      const Floats weights = load(a + k * stride + i);
      UNROLL for (int r = 0; r < kRows; ++r) sums[r][k] = fma(load(x[r] + i), weights, sums[r][k]);
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int k = 0; k < kRankStep; ++k) hidden[r * rank + k] = sum_lanes(sums[r][k]);
  }
}

// out[rows[r]][one panel] += scale * that panel of B, times hidden[r].
template <int kRows>
void expand(const float* hidden, int rank, const float* b, float scale, const int* rows, float* out,
            size_t stride) {
  constexpr int kWidth = kPanel / kLanes;
  Floats sums[kRows][kWidth];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int h = 0; h < kWidth; ++h) sums[r][h] = splat(0.0f);
  }
  for (int k = 0; k < rank; ++k) {
    UNROLL for (int h = 0; h < kWidth; ++h) {
      const Floats weights = load(b + k * kPanel + h * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r][h] = fma(splat(hidden[r * rank + k]), weights, sums[r][h]);
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int h = 0; h < kWidth; ++h) {
      float* to = out + rows[r] * stride + h * kLanes;
      store(to, fma(sums[r][h], splat(scale), load(to)));
    }
  }
}

class AdaptedLinearOp : public Op {
 public:
  AdaptedLinearOp(Tensor x, std::optional<Norm> norm, std::vector<Projection> projections,
                  const std::vector<std::optional<Deltas>>& deltas, std::optional<Tensor> residual,
                  float scale, std::optional<Tensor> spare)
      : x_(x),
        norm_(norm),
        scale_(scale),
        plain_(linear_op(x, norm, projections, residual, scale)) {
    // The deltas come before the gate, so it cannot stay fused where there are any.
    if (Projection& up = projections.back(); up.gating) {
      gate_ = {*up.gating, up.out, spare.value()};
      up = {up.matrix, *spare, std::nullopt};
      ungated_ = linear_op(x, norm, projections, residual, scale);
    }
    for (size_t p = 0; p < projections.size(); ++p) {
      if (!deltas.at(p)) continue;
      if (deltas[p]->inputs != x.width || deltas[p]->outputs != projections[p].out.width) {
        throw std::invalid_argument("deltas do not fit their matrix");
      }
      targets_.push_back({*deltas[p], projections[p].out});
    }
  }

  void run(Step& step) const override {
    if (std::ranges::none_of(step.spans, [&](const Span& s) { return is_adapted(s.adapter); })) {
      return plain_->run(step);
    }
    (gate_ ? ungated_ : plain_)->run(step);
    add_deltas(step);
    if (gate_) apply_gate(step);
  }

 private:
  struct Target {
    Deltas deltas;
    Tensor out;
  };
  struct Gate {
    Gating gating;
    Tensor gate, up;
  };
  // Some rows of one adapter, for one target.
  struct Run {
    const Target* target;
    int slot, rank;
    int first, count;  // in Plan::rows
    size_t hidden;     // where its rows of A x begin
  };
  struct Task {
    int run;
    int first;  // rank, or panel
  };
  struct Plan {
    std::vector<int> rows;  // those with an adapter, slot by slot
    std::vector<const float*> inputs;
    std::vector<Run> runs;
    std::vector<Task> shrinks, expansions;
    size_t hidden_floats;
  };

  bool is_adapted(int slot) const {
    return slot >= 0 && std::ranges::any_of(targets_, [&](const Target& target) {
             return rank_of(target.deltas, slot) > 0;
           });
  }

  static int rank_of(const Deltas& deltas, int slot) {
    if (slot >= deltas.slots || deltas.ranks[slot] > deltas.max_rank) {
      throw std::out_of_range("an adapter is outside its slots");
    }
    return deltas.ranks[slot];
  }

  void make_plan(const Step& step, Plan& plan) const {
    const auto slot_of = [&](int r) {
      return step.rows[x_.output_rows_only ? step.output_rows[r] : r].span->adapter;
    };
    auto& rows = plan.rows;
    rows.clear(), plan.runs.clear(), plan.shrinks.clear(), plan.expansions.clear();
    plan.hidden_floats = 0;
    for (int r = 0; r < step.num_rows(x_); ++r) {
      if (is_adapted(slot_of(r))) rows.push_back(r);
    }
    std::ranges::sort(rows, {}, [&](int r) { return std::pair(slot_of(r), r); });
    for (int first = 0, end = 0; first < int(rows.size()); first = end) {
      const int slot = slot_of(rows[first]), most = std::min<int>(rows.size(), first + kRunRows);
      while (end < most && slot_of(rows[end]) == slot) ++end;
      for (const Target& target : targets_) {
        const int rank = rank_of(target.deltas, slot), run = plan.runs.size();
        if (rank <= 0) continue;
        plan.runs.push_back({&target, slot, rank, first, end - first, plan.hidden_floats});
        plan.hidden_floats += size_t(end - first) * rank;
        for (int k = 0; k < rank; k += kRankStep) plan.shrinks.push_back({run, k});
        for (int p = 0; p * kPanel < target.out.width; p += kPanelsPerTask) {
          plan.expansions.push_back({run, p});
        }
      }
    }
  }

  void add_deltas(Step& step) const {
    thread_local Plan kept;  // so that a warm step allocates nothing
    Plan& plan = kept;       // the caller's, in whichever thread runs a task
    make_plan(step, plan);
    if (plan.rows.empty()) return;
    const size_t stride = x_.stride();
    float* normed = norm_ ? step.scratch[1].get<float>(plan.rows.size() * stride) : nullptr;
    float* hidden = step.scratch[2].get<float>(plan.hidden_floats);

    plan.inputs.clear();
    for (const int r : plan.rows) {
      plan.inputs.push_back(norm_ ? normed + plan.inputs.size() * stride : x_.row(r));
    }
    if (norm_) {
      step.pool.for_each(plan.rows.size(), kRowsPerTask, [&](int i) {
        norm_->apply(x_.row(plan.rows[i]), x_.width, normed + i * stride);
      });
    }
    step.pool.for_each(plan.shrinks.size(), [&](int t) {
      const int k = plan.shrinks[t].first;
      const Run& run = plan.runs[plan.shrinks[t].run];
      const Deltas& deltas = run.target->deltas;
      const float* a = deltas.a + run.slot * deltas.a_floats() + k * stride;
      for_each_tile<kTileRows>(run.count, [&](auto height, int r) {
        shrink<height>(&plan.inputs[run.first + r], a, stride,
                       hidden + run.hidden + r * run.rank + k, run.rank);
      });
    });
    step.pool.for_each(plan.expansions.size(), [&](int t) {
      const int first = plan.expansions[t].first;
      const Run& run = plan.runs[plan.expansions[t].run];
      const Deltas& deltas = run.target->deltas;
      const Tensor& out = run.target->out;
      for (int p = first; p < first + kPanelsPerTask && p * kPanel < out.width; ++p) {
        const float* b = deltas.b + run.slot * deltas.b_floats() + size_t(p) * run.rank * kPanel;
        for_each_tile<kTileRows>(run.count, [&](auto height, int r) {
          expand<height>(hidden + run.hidden + r * run.rank, run.rank, b, scale_,
                         &plan.rows[run.first + r], out.data + p * kPanel, out.stride());
        });
      }
    });
  }

  void apply_gate(Step& step) const {
    step.pool.for_each(step.num_rows(x_), kRowsPerTask, [&](int r) {
      float* gate = gate_->gate.row(r);
      const float* up = gate_->up.row(r);
      for (size_t c = 0; c < gate_->gate.stride(); c += kLanes) {
        store(gate + c, gate_->gating.apply(load(gate + c), load(up + c)));
      }
    });
  }

  Tensor x_;
  std::optional<Norm> norm_;
  float scale_;
  std::unique_ptr<Op> plain_, ungated_;
  std::optional<Gate> gate_;
  std::vector<Target> targets_;
};

}  // namespace

std::unique_ptr<Op> adapted_linear_op(Tensor x, std::optional<Norm> norm,
                                      std::vector<Projection> projections,
                                      std::vector<std::optional<Deltas>> deltas,
                                      std::optional<Tensor> residual, float scale,
                                      std::optional<Tensor> spare) {
  return std::make_unique<AdaptedLinearOp>(x, norm, std::move(projections), deltas, residual, scale,
                                           spare);
}

}  // namespace greenroom::ISA
