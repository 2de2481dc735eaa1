// Several residual streams, side by side in a row, and routing by token id.
#include "latent.h"

namespace greenroom::ISA {
namespace {

// Divides each line of a square matrix by its sum. A line's elements are `step` apart.
void balance(Floats* matrix, int size, int line_step, int step, Floats epsilon) {
  for (int line = 0; line < size; ++line, matrix += line_step) {
    Floats total = epsilon;
    for (int i = 0; i < size; ++i) total = total + matrix[i * step];
    const Floats inverse = splat(1.0f) / total;
    for (int i = 0; i < size; ++i) matrix[i * step] = matrix[i * step] * inverse;
  }
}

void sinkhorn(Floats* matrix, int size, int iterations, Floats epsilon) {
  for (Floats* row = matrix; row < matrix + size * size; row += size) {
    Floats peak = row[0];
    for (int i = 1; i < size; ++i) peak = max(peak, row[i]);
    for (int i = 0; i < size; ++i) row[i] = exp_nonpositive(row[i] - peak);
  }
  balance(matrix, size, size, 1, splat(0.0f));
  for (int i = 0; i < size * size; ++i) matrix[i] = matrix[i] + epsilon;
  for (int i = 0; i < iterations; ++i) {
    if (i) balance(matrix, size, size, 1, epsilon);
    balance(matrix, size, 1, size, epsilon);
  }
}

// to += the sum over streams i of weights[i * step] * stream i.
void add_streams(const float* __restrict streams, int count, int width, const float* weights,
                 int step, float* __restrict to) {
  for (int i = 0; i < count; ++i, streams += width) {
    const float weight = weights[i * step];
    for (int c = 0; c < width; ++c) to[c] += weight * streams[c];
  }
}

}  // namespace

std::unique_ptr<Op> repeat_op(Tensor x, Tensor out) {
  return make_op([=](Step& step) {
    step.pool.for_each(step.num_rows(x), kRowsPerTask, [&](int r) {
      for (int c = 0; c < out.width; c += x.width) std::copy_n(x.row(r), x.width, out.row(r) + c);
      std::fill(out.row(r) + out.width, out.row(r + 1), 0.0f);
    });
  });
}

// Each lane is one row.
std::unique_ptr<Op> mixing_op(Tensor logits, int streams, std::vector<float> scales,
                              std::vector<float> biases, float epsilon, int iterations,
                              Tensor out) {
  return make_op([=](Step& step) {
    const int num_rows = step.num_rows(logits);
    step.pool.for_each(ceil_div(num_rows, kLanes), [&](int tile) {
      thread_local Scratch scratch;
      Floats* columns = scratch.get<Floats>(out.width);
      const int first = tile * kLanes, rows = std::min(kLanes, num_rows - first);
      float lanes[kLanes] = {};
      for (int c = 0; c < out.width; ++c) {
        for (int r = 0; r < rows; ++r) lanes[r] = logits.row(first + r)[c];
        const Floats logit = fma(load(lanes), splat(scales[c]), splat(biases[c]));
        columns[c] = c < streams       ? sigmoid(logit) + splat(epsilon)
                     : c < 2 * streams ? sigmoid(logit) * splat(2.0f)
                                       : logit;
      }
      if (out.width > streams) sinkhorn(columns + 2 * streams, streams, iterations, splat(epsilon));
      std::fill(out.row(first), out.row(first + rows), 0.0f);
      for (int c = 0; c < out.width; ++c) {
        store(lanes, columns[c]);
        for (int r = 0; r < rows; ++r) out.row(first + r)[c] = lanes[r];
      }
    });
  });
}

std::unique_ptr<Op> read_streams_op(Tensor x, Tensor weights, Tensor out) {
  return make_op([=](Step& step) {
    step.pool.for_each(step.num_rows(x), kRowsPerTask, [&](int r) {
      std::fill(out.row(r), out.row(r + 1), 0.0f);
      add_streams(x.row(r), x.width / out.width, out.width, weights.row(r), 1, out.row(r));
    });
  });
}

std::unique_ptr<Op> write_streams_op(Tensor x, Tensor weights, Tensor branch, Tensor out) {
  const int width = branch.width, count = x.width / width;
  return make_op([=](Step& step) {
    step.pool.for_each(step.num_rows(x), kRowsPerTask, [&](int r) {
      std::fill(out.row(r), out.row(r + 1), 0.0f);
      for (int j = 0; j < count; ++j) {
        float* to = out.row(r) + j * width;
        add_streams(x.row(r), count, width, weights.row(r) + 2 * count + j, count, to);
        add_streams(branch.row(r), 1, width, weights.row(r) + count + j, 1, to);
      }
    });
  });
}

std::unique_ptr<Op> by_token_op(Tensor logits, std::vector<int> table, int each, float shut,
                                Tensor out) {
  return make_op([=](Step& step) {
    for (size_t r = 0; r < step.rows.size(); ++r) {
      const size_t token = step.rows[r].span->tokens[step.rows[r].position];
      std::fill(std::fill_n(out.row(r), out.width, shut), out.row(r + 1), 0.0f);
      for (int i = 0; i < each; ++i) {
        const int expert = table.at(token * each + i);
        out.row(r)[expert] = logits.row(r)[expert];
      }
    }
  });
}

}  // namespace greenroom::ISA
