// Products of one input with several matrices. The norm before them and the bias, activation, gate
// and residual after them happen while the values are at hand.
#include <algorithm>

#include "ops.h"

namespace greenroom::ISA {
namespace {

class LinearOp : public Op {
 public:
  LinearOp(Tensor x, std::optional<Norm> norm, std::vector<Projection> projections,
           std::optional<Tensor> residual, float scale)
      : x_(x),
        norm_(norm),
        projections_(std::move(projections)),
        residual_(residual),
        scale_(scale) {
    for (size_t p = 0; p < projections_.size(); ++p) {
      const Matrix& matrix = projections_[p].matrix;
      // Matrices of one format share their prepared input.
      auto input = std::find_if(inputs_.begin(), inputs_.end(),
                                [&](const Input& i) { return i.format == matrix.format; });
      if (input == inputs_.end()) {
        input = inputs_.insert(input, {matrix.format, matrix.input_row_bytes(), bytes_per_row_});
        bytes_per_row_ += matrix.input_row_bytes();
      }
      input_offsets_.push_back(input->offset);
      if (projections_[p].gating) continue;
      for (int panel = 0; panel < matrix.panels(); ++panel) tasks_.push_back({p, panel});
    }
  }

  void run(Step& step) const override {
    const int rows = step.num_rows(x_);
    if (rows == 0) return;
    std::byte* prepared = step.scratch[0].get<std::byte>(rows * bytes_per_row_);
    step.pool.for_each(rows, kRowsPerTask, [&](int r) { prepare(r, rows, prepared); });
    step.pool.for_each(tasks_.size(), [&](int t) {
      size_t p = tasks_[t].projection;
      do {
        const auto& [matrix, out, gating, activation] = projections_[p];
        const Product product{&matrix,      prepared + rows * input_offsets_[p],
                              rows,         out.data,
                              out.stride(), residual_ ? residual_->data : nullptr,
                              scale_,       gating ? &*gating : nullptr,
                              activation};
        matrix.format->multiply(product, tasks_[t].panel);
      } while (++p < projections_.size() && projections_[p].gating);
    });
  }

 private:
  struct Input {
    const Format* format;
    size_t row_bytes;
    size_t offset;  // of its rows in the scratch memory, in units of the row count
  };
  struct Task {
    size_t projection;
    int panel;
  };

  void prepare(int r, int rows, std::byte* prepared) const {
    const float* row = x_.row(r);
    if (norm_) {
      thread_local Scratch scratch;
      float* normed = scratch.get<float>(x_.stride());
      norm_->apply(row, x_.width, normed);
      row = normed;
    }
    for (const auto& [format, row_bytes, offset] : inputs_) {
      format->prepare(row, x_.stride() / kGroup, prepared + rows * offset + r * row_bytes);
    }
  }

  Tensor x_;
  std::optional<Norm> norm_;
  std::vector<Projection> projections_;
  std::optional<Tensor> residual_;
  float scale_;
  std::vector<Input> inputs_;
  std::vector<size_t> input_offsets_;
  size_t bytes_per_row_ = 0;
  std::vector<Task> tasks_;
};

}  // namespace

std::unique_ptr<Op> linear_op(Tensor x, std::optional<Norm> norm,
                              std::vector<Projection> projections, std::optional<Tensor> residual,
                              float scale) {
  return std::make_unique<LinearOp>(x, norm, std::move(projections), residual, scale);
}

}  // namespace greenroom::ISA
