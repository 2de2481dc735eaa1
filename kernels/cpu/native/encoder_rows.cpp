// The ops of an encoder that are neither a product nor attention.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "ops.h"

namespace greenroom::ISA {
namespace {

// The mean of f(x) over a row, where f takes vectors and single values alike.
template <class F>
INLINE float mean_of(const float* x, int width, const F& f) {
  Floats sums = splat(0.0f);
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) sums = sums + lanewise(f, load(x + i));
  float total = sum_lanes(sums);
  for (; i < width; ++i) total += f(x[i]);
  return total / width;
}

void add_table_row(const Matrix& table, int index, float* to) {
  thread_local Scratch scratch;
  float* row = scratch.get<float>(round_up(table.inputs, kGroup));
  table.format->unpack_row(table, index, row);
  for (int i = 0; i < table.inputs; ++i) to[i] += row[i];
}

}  // namespace

std::unique_ptr<Op> embed_places_op(Tensor x, Matrix positions, int first_position, Matrix segments,
                                    Tensor out) {
  return make_op([=](Step& step) {
    for (const Span& span : step.spans) {
      if (span.count > positions.outputs - first_position) {
        throw std::out_of_range("a sequence is longer than the table of positions");
      }
    }
    step.pool.for_each(step.rows.size(), kRowsPerTask, [&](int r) {
      const auto& [span, position] = step.rows[r];
      const bool second = position >= span->second_segment && segments.outputs > 1;
      std::copy_n(x.row(r), x.stride(), out.row(r));
      add_table_row(segments, second, out.row(r));
      add_table_row(positions, first_position + position, out.row(r));
    });
  });
}

std::unique_ptr<Op> layer_norm_op(Tensor x, const float* weight, const float* bias, float epsilon,
                                  Tensor out) {
  return make_op([=](Step& step) {
    step.pool.for_each(step.num_rows(x), kRowsPerTask, [&](int r) {
      const float* from = x.row(r);
      float* to = out.row(r);
      // Two passes, since mean(x²) - mean(x)² would cancel where the mean is large.
      const float mean = mean_of(from, x.width, [](auto v) { return v; });
      const float variance =
          mean_of(from, x.width, [=](auto v) { return (v - mean) * (v - mean); });
      const float inverse = 1 / std::sqrt(variance + epsilon);
      for (int i = 0; i < x.width; ++i) to[i] = (from[i] - mean) * inverse * weight[i] + bias[i];
      std::fill(to + out.width, out.row(r + 1), 0.0f);
    });
  });
}

std::unique_ptr<Op> pool_op(Tensor x, Pooling pooling, Tensor out) {
  return make_op([=](Step& step) {
    step.pool.for_each(step.spans.size(), [&](int s) {
      const int first = step.spans[s].first_row, count = step.spans[s].count, end = first + count;
      for (size_t i = 0; i < x.stride(); i += kLanes) {
        Floats pooled = load(x.row(pooling == Pooling::kLast ? end - 1 : first) + i);
        if (pooling == Pooling::kMax) {
          for (int r = first + 1; r < end; ++r) pooled = max(pooled, load(x.row(r) + i));
        } else if (pooling == Pooling::kMean) {
          for (int r = first + 1; r < end; ++r) pooled = pooled + load(x.row(r) + i);
          pooled = pooled / splat(float(count));
        }
        store(out.row(s) + i, pooled);
      }
    });
  });
}

}  // namespace greenroom::ISA
