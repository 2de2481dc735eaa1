// The ops that treat each row by itself and multiply no matrix.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "parallel.h"

namespace greenroom::ISA {

void Norm::apply(const float* from, int count, float* to) const {
  for (int start = 0; start < count; start += width) {
    const float* x = from + start;
    Floats squares = splat(0.0f);
    int i = 0;
    for (; i + kLanes <= width; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
    float total = sum_lanes(squares);
    for (; i < width; ++i) total += x[i] * x[i];
    const float inverse = 1 / std::sqrt(total / width + epsilon);
    for (i = 0; i < width; ++i) to[start + i] = x[i] * inverse * weight[i];
  }
  std::fill(to + count, to + round_up(count, kGroup), 0.0f);
}

std::unique_ptr<Op> embed_op(Matrix table, float scale, Tensor out) {
  table.multiplier *= scale;
  return make_op([=](Step& step) {
    for (const auto& [span, position] : step.rows) {
      if (uint32_t(span->tokens[position]) >= uint32_t(table.outputs)) {
        throw std::out_of_range("a token id is outside the vocabulary");
      }
    }
    step.pool.for_each(step.rows.size(), [&](int r) {
      const Row& row = step.rows[r];
      table.format->unpack_row(table, row.span->tokens[row.position], out.row(r));
    });
  });
}

std::unique_ptr<Op> embed_part_op(Matrix table, int first_token, float scale, Tensor out) {
  table.multiplier *= scale;
  return make_op([=](Step& step) {
    step.pool.for_each(step.rows.size(), [&](int r) {
      const Row& row = step.rows[r];
      const uint32_t index = uint32_t(row.span->tokens[row.position]) - first_token;
      if (index < uint32_t(table.outputs))
        return table.format->unpack_row(table, index, out.row(r));
      std::fill_n(out.row(r), out.stride(), 0.0f);
    });
  });
}

std::unique_ptr<Op> clear_op(Tensor x) {
  return make_op([=](Step& step) { std::fill(x.row(0), x.row(step.num_rows(x)), 0.0f); });
}

// Each row becomes the cosines of its position's angles, then their sines.
std::unique_ptr<Op> rotation_op(std::vector<float> frequencies, float scale, Tensor out) {
  return make_op([=](Step& step) {
    step.pool.for_each(step.rows.size(), kRowsPerTask, [&](int r) {
      for (size_t i = 0; i < frequencies.size(); ++i) {
        // The angle is rounded to 32 bits, as it was when the model was trained.
        const double angle = float(step.rows[r].position) * frequencies[i];
        out.row(r)[i] = float(std::cos(angle)) * scale;
        out.row(r)[frequencies.size() + i] = float(std::sin(angle)) * scale;
      }
    });
  });
}

std::unique_ptr<Op> norm_op(Tensor x, Norm norm, Tensor out) {
  return make_op([=](Step& step) {
    step.pool.for_each(step.num_rows(x), kRowsPerTask,
                       [&](int r) { norm.apply(x.row(r), x.width, out.row(r)); });
  });
}

std::unique_ptr<Op> add_op(Tensor x, Tensor y, Tensor out) {
  return make_op([=](Step& step) {
    step.pool.for_each(step.num_rows(x), kRowsPerTask, [&](int r) {
      for (size_t c = 0; c < out.stride(); c += kLanes) {
        store(out.row(r) + c, load(x.row(r) + c) + load(y.row(r) + c));
      }
    });
  });
}

std::unique_ptr<Op> gated_op(Tensor x, Tensor gate, bool is_silu, Tensor out) {
  return make_op([=](Step& step) {
    step.pool.for_each(step.num_rows(x), kRowsPerTask, [&](int r) {
      for (size_t c = 0; c < out.stride(); c += kLanes) {
        const Floats g = gate.width == 1 ? splat(*gate.row(r)) : load(gate.row(r) + c);
        store(out.row(r) + c, load(x.row(r) + c) * (is_silu ? silu(g) : sigmoid(g)));
      }
    });
  });
}

std::unique_ptr<Op> output_rows_op(Tensor x, Tensor out) {
  return make_op([=](Step& step) {
    for (size_t r = 0; r < step.output_rows.size(); ++r) {
      std::copy_n(x.row(step.output_rows[r]), x.stride(), out.row(r));
    }
  });
}

}  // namespace greenroom::ISA
