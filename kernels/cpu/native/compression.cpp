// Pools each group of tokens into one entry, once its last token has come.
#include "latent.h"

namespace greenroom::ISA {

std::unique_ptr<Op> group_rotation_op(std::vector<float> frequencies, float scale, int every,
                                      Tensor out) {
  return make_op([=](Step& step) {
    step.pool.for_each(step.rows.size(), kRowsPerTask * every, [&](int r) {
      const int first = step.rows[r].position + 1 - every;
      if (first % every) return;
      for (size_t i = 0; i < frequencies.size(); ++i) {
        const double angle = float(first) * frequencies[i];  // rounded as in `rotation_op`
        out.row(r)[i] = float(std::cos(angle)) * scale;
        out.row(r)[frequencies.size() + i] = float(std::sin(angle)) * scale;
      }
    });
  });
}

std::unique_ptr<Op> compress_op(Entries values, Entries gates, std::vector<float> bias, int every,
                                Tensor out) {
  const int dim = out.width, groups = values.width / dim;
  const size_t stride = values.padded() + kLanes;  // the second half need not be aligned
  return make_op([=](Step& step) {
    values.store.check_tables(step);
    gates.store.check_tables(step);
    step.pool.for_each(step.rows.size(), [&](int r) {
      const auto& [span, position] = step.rows[r];
      if ((position + 1) % every) return;
      const int count = std::min(groups * every, position + 1), first = position + 1 - count;
      thread_local Scratch scratch;
      float* memory = scratch.get<float>(2 * count * stride);
      std::fill_n(memory, 2 * count * stride, 0.0f);
      for (int t = 0; t < count; ++t) {
        float *value = memory + 2 * t * stride, *gate = value + stride;
        values.read(*span, first + t, value);
        gates.read(*span, first + t, gate);
        for (int c = 0; c < gates.width; ++c) gate[c] += bias[t % every * gates.width + c];
      }
      for (int c = 0; c < dim; c += kLanes) {
        const auto value = [&](int t) {
          return memory + 2 * t * stride + (t < count - every ? 0 : values.width - dim) + c;
        };
        Floats peak = splat(-kInfinity), total = splat(0.0f), sum = splat(0.0f);
        for (int t = 0; t < count; ++t) peak = max(peak, load(value(t) + stride));
        for (int t = 0; t < count; ++t) {
          const Floats weight = exp_nonpositive(load(value(t) + stride) - peak);
          total = total + weight;
          sum = fma(weight, load(value(t)), sum);
        }
        store(out.row(r) + c, sum / total);
      }
      std::fill(out.row(r) + dim, out.row(r + 1), 0.0f);
    });
  });
}

}  // namespace greenroom::ISA
