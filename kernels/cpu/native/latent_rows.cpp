// What comes before and after latent attention: RoPE, each head's own matrix, and the cache write.
#include "latent.h"

namespace greenroom::ISA {

void Turning::apply(int row, bool backwards, float* head) const {
  const int pairs = rotation.width / 2, step = interleaved ? 2 : 1, gap = interleaved ? 1 : pairs;
  const float* angles = rotation.row(row);
  for (int i = 0; i < pairs; ++i) {
    const float cos = angles[i], sin = backwards ? -angles[pairs + i] : angles[pairs + i];
    float* pair = head + first + i * step;
    const float a = pair[0], b = pair[gap];
    pair[0] = a * cos - b * sin;
    pair[gap] = b * cos + a * sin;
  }
}

std::unique_ptr<Op> turn_op(Tensor x, int heads, Turning turning, bool backwards, Tensor out) {
  return make_op([=](Step& step) {
    step.pool.for_each(step.rows.size(), kRowsPerTask, [&](int r) {
      std::copy_n(x.row(r), x.stride(), out.row(r));
      for (int h = 0; h < heads; ++h) turning.apply(r, backwards, out.row(r) + x.width / heads * h);
    });
  });
}

std::unique_ptr<Op> by_head_op(Tensor x, std::vector<Matrix> matrices, Tensor out) {
  return make_op([=](Step& step) {
    const Matrix& shape = matrices[0];
    const int rows = step.num_rows(x), heads = matrices.size(), panels = shape.panels();
    if (rows == 0) return;
    const size_t row_bytes = shape.input_row_bytes(), head_bytes = rows * row_bytes;
    std::byte* prepared = step.scratch[0].get<std::byte>(heads * head_bytes);
    step.pool.for_each(heads * rows, 2 * kRowsPerTask, [&](int t) {
      thread_local Scratch scratch;
      const int size = shape.groups() * kGroup;
      float* head = scratch.get<float>(size);
      std::fill(std::copy_n(x.row(t % rows) + t / rows * shape.inputs, shape.inputs, head),
                head + size, 0.0f);
      shape.format->prepare(head, shape.groups(), prepared + t * row_bytes);
    });

    // A product writes whole panels, so heads that end inside one are moved together afterwards.
    const int padded = panels * kPanel;
    const bool is_direct = padded == shape.outputs;
    const size_t stride = size_t(heads) * padded;
    float* results = is_direct ? out.data : step.scratch[1].get<float>(rows * stride);
    step.pool.for_each(heads * panels, [&](int t) {
      const int h = t / panels;
      shape.format->multiply(
          {&matrices[h], prepared + h * head_bytes, rows, results + h * padded, stride},
          t % panels);
    });
    if (is_direct) return;
    step.pool.for_each(rows, kRowsPerTask, [&](int r) {
      float* to = out.row(r);
      for (int h = 0; h < heads; ++h) {
        to = std::copy_n(results + r * stride + h * padded, shape.outputs, to);
      }
      std::fill(to, out.row(r + 1), 0.0f);
    });
  });
}

std::unique_ptr<Op> write_entries_op(Tensor x, std::optional<Norm> norm,
                                     std::optional<Turning> turning, Entries entries) {
  return make_op([=](Step& step) {
    entries.store.check_tables(step);
    step.pool.for_each(step.rows.size(), kRowsPerTask, [&](int r) {
      const auto& [span, position] = step.rows[r];
      if (!entries.store.makes_entry_at(position)) return;
      thread_local Scratch scratch;
      float* entry = scratch.get<float>(x.stride());
      const int normed = norm ? norm->width : 0;
      if (norm) norm->apply(x.row(r), normed, entry);
      std::copy(x.row(r) + normed, x.row(r + 1), entry + normed);
      if (turning) turning->apply(r, false, entry);
      entries.write(*span, position / entries.store.every, entry);
    });
  });
}

}  // namespace greenroom::ISA
