// The short convolution, and the recurrence of the gated delta net and of Mamba-2.
#include "recurrent.h"

#include <cmath>

namespace greenroom::ISA {
namespace {

// The end of the certain tokens that the row's span leaves in the row's block.
int settled_end(const Row& row, int block_size) {
  const Span& span = *row.span;
  return std::min(span.start + span.count - span.guesses, round_up(row.position + 1, block_size));
}

class ConvolveOp : public Op {
 public:
  ConvolveOp(Tensor x, std::vector<float> kernel, Store cache, int ring_size,
             std::vector<Tensor> parts)
      : x_(x),
        taps_(kernel.size() / x.width - 1),
        ring_size_(ring_size),
        kernel_(std::move(kernel)),
        zeros_(x.width),
        cache_(cache),
        parts_(std::move(parts)) {}

  void run(Step& step) const override {
    cache_.check_tables(step);
    const int rows = step.rows.size();
    const float** inputs = step.scratch[0].get<const float*>(rows * taps_);
    step.pool.for_each(rows, [&](int r) { convolve(step.rows[r], r, inputs + r * taps_); });
    // Only now, since a span's last rows take the places that its first ones read.
    step.pool.for_each(rows, kRowsPerTask, [&](int r) {
      const Row& row = step.rows[r];
      if (row.position > settled_end(row, cache_.block_size()) - taps_) {
        std::copy_n(x_.row(r), x_.width, kept(*row.span, row.position));
      }
    });
  }

 private:
  float* kept(const Span& span, int position) const {
    return cache_.in_block<float>(span, position / cache_.block_size()) +
           position % ring_size_ * x_.width;
  }

  void convolve(const Row& row, int r, const float** inputs) const {
    for (int tap = 0; tap < taps_; ++tap) {
      const int back = taps_ - 1 - tap, position = row.position - back;
      inputs[tap] = position >= row.span->start ? x_.row(r - back)
                    : position >= 0             ? kept(*row.span, position)
                                                : zeros_.data();
    }
    const int width = x_.width, taps = taps_;
    const float* kernel = kernel_.data();
    int channel = 0;
    for (const Tensor& part : parts_) {
      float* out = part.row(r);
      for (const int end = channel + part.width; channel < end; channel += kLanes, out += kLanes) {
        Floats sum = load(kernel + channel);
        for (int tap = 0; tap < taps; ++tap) {
          sum = fma(load(kernel + (1 + tap) * width + channel), load(inputs[tap] + channel), sum);
        }
        store(out, silu(sum));
      }
      std::fill(out, part.row(r + 1), 0.0f);
    }
  }

  Tensor x_;
  int taps_, ring_size_;
  std::vector<float> kernel_, zeros_;
  Store cache_;
  std::vector<Tensor> parts_;
};

// What one token does to a tile of a state: 16 value channels of a head, by all its key channels.
struct Token {
  const float *keys, *queries, *decays;
  Floats values, strength;
};

// The sum of weights[i] * line(i), in four runs so that no addition waits for the one before.
template <class F>
INLINE Floats weighed_lines(const float* weights, int count, F line) {
  Floats sums[4] = {};
  for (int i = 0; i < count; i += 4) {
    UNROLL for (int j = 0; j < 4; ++j) sums[j] = fma(line(i + j), splat(weights[i + j]), sums[j]);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Takes the tile `from` one token on, into `to`, which may be the same. Returns Sᵀq.
template <bool kIsDelta, bool kDecaysByChannel>
Floats advance(const float* from, float* to, int key_dim, const Token& token) {
  const float *keys = token.keys, *decays = token.decays;
  const Floats decay = splat(*decays);
  const auto decayed = [&](int i) {
    return load(from + i * kLanes) * (kDecaysByChannel ? splat(decays[i]) : decay);
  };
  const auto stored = [&](int i, Floats line) {
    store(to + i * kLanes, line);
    return line;
  };
  Floats news = token.values;
  if constexpr (kIsDelta) {
    news = news - weighed_lines(keys, key_dim, [&](int i) { return stored(i, decayed(i)); });
  }
  news = news * token.strength;
  return weighed_lines(token.queries, key_dim, [&](int i) {
    return stored(i, fma(splat(keys[i]), news, kIsDelta ? load(to + i * kLanes) : decayed(i)));
  });
}

// Tiles do not depend on each other, so a thread takes one through a whole span, in its L1 cache.
class RecurOp : public Op, Recurrence {
 public:
  RecurOp(std::vector<Tensor> inputs, Recurrence recurrence, Store cache, Tensor out)
      : Recurrence(std::move(recurrence)),
        q_(inputs.at(0)),
        k_(inputs.at(1)),
        v_(inputs.at(2)),
        time_(inputs.at(3)),
        cache_(cache),
        out_(out) {
    if (inputs.size() > 4) beta_ = inputs[4];
    advance_ = !beta_              ? advance<false, false>
               : decays_by_channel ? advance<true, true>
                                   : advance<true, false>;
    rates.resize(round_up(time_.width, kLanes));
    time_bias.resize(rates.size());
  }

  void run(Step& step) const override {
    cache_.check_tables(step);
    const int rows = step.rows.size(), tiles = v_.width / kLanes;
    float* updates = step.scratch[0].get<float>(size_t(rows) * update.end);
    const auto update_of = [&](size_t r) { return updates + r * update.end; };
    step.pool.for_each(rows, [&](int r) { prepare(r, update_of(r)); });
    step.pool.for_each(step.spans.size() * tiles, kRowsPerTask, [&](int t) {
      const Span& span = step.spans[t / tiles];
      scan(span, t % tiles * kLanes, update_of(span.first_row));
    });
    // Only now has every tile replayed the guesses that these replace.
    for (int r = 0; r < rows; ++r) {
      const auto& [span, position] = step.rows[r];
      const int settled = settled_end(step.rows[r], cache_.block_size());
      float* block = block_of(*span, position);
      if (position >= settled) std::copy_n(update_of(r), update.queries, guess(block, position));
      if (position == settled - 1) std::memcpy(lag(block), &settled, sizeof settled);
    }
  }

 private:
  float* block_of(const Span& span, int position) const {
    return cache_.in_block<float>(span, position / cache_.block_size());
  }
  float* guess(float* block, int position) const {
    return block + key_dim * v_.width + position % most_guesses * update.queries;
  }
  float* lag(float* block) const { return guess(block, 0) + most_guesses * update.queries; }

  void copy_heads(const float* from, float length, float* to) const {
    for (const float* end = from + k_.width; from < end; from += key_dim, to += key_dim) {
      float scale = 1;
      if (beta_) {
        Floats squares = {};
        for (int i = 0; i < key_dim; i += kLanes)
          squares = fma(load(from + i), load(from + i), squares);
        scale = length / std::sqrt(sum_lanes(squares) + unit_epsilon);
      }
      for (int i = 0; i < key_dim; i += kLanes) store(to + i, load(from + i) * splat(scale));
    }
  }

  void prepare(int r, float* to) const {
    copy_heads(k_.row(r), 1, to);
    copy_heads(q_.row(r), 1 / std::sqrt(float(key_dim)), to + update.queries);
    std::copy_n(v_.row(r), v_.width, to + update.values);
    for (int i = 0; i < time_.width; i += kLanes) {
      const Floats dt = softplus(load(time_.row(r) + i) + load(&time_bias[i]));
      store(to + update.decays + i, exp_nonpositive(load(&rates[i]) * dt));
      if (i < heads)
        store(to + update.strengths + i, beta_ ? sigmoid(load(beta_->row(r) + i)) : dt);
    }
    std::fill(out_.row(r) + out_.width, out_.row(r + 1), 0.0f);
  }

  // Takes the tile that begins at the value channel `channel` through the span.
  void scan(const Span& span, int channel, const float* updates) const {
    const int head = channel / value_dim, keys = head / (heads / key_heads) * key_dim;
    const int decays = update.decays + head * (decays_by_channel ? key_dim : 1);
    const int tile = channel * key_dim, end = span.start + span.count;
    // For the states that belong in no block: the first, and those of guesses.
    thread_local Scratch scratch;
    float* const spare = scratch.get<float>(key_dim * kLanes);

    const float* state = spare;
    float* before = nullptr;
    int position = 0;
    if (span.start) {
      before = block_of(span, span.start - 1);
      state = before + tile;
      position =
          std::clamp(read<int>(lag(before)), std::max(0, span.start - most_guesses), span.start);
    } else {
      std::fill_n(spare, key_dim * kLanes, 0.0f);
    }
    for (; position < end; ++position) {
      const int index = position - span.start;
      const bool is_replay = index < 0, is_certain = !is_replay && position < end - span.guesses;
      const float* own = is_replay ? guess(before, position) : updates + size_t(index) * update.end;
      if (!is_replay && position + 1 < end) prefetch(own + update.end, keys, channel, decays);
      const Token token{own + keys, own + keys + (is_replay ? 0 : update.queries), own + decays,
                        load(own + update.values + channel), splat(own[update.strengths + head])};
      float* next = is_certain ? block_of(span, position) + tile : spare;
      const Floats out = advance_(state, next, key_dim, token);
      state = next;
      if (is_replay) continue;
      store(out_.row(span.first_row + index) + channel,
            skip.empty() ? out : fma(splat(skip[head]), token.values, out));
    }
  }

  // A tile's parts of an update are too short and too far apart for the processor to foresee.
  void prefetch(const float* next, int keys, int channel, int decays) const {
    for (int i = 0; i < key_dim; i += kLanes) {
      __builtin_prefetch(next + keys + i);
      __builtin_prefetch(next + update.queries + keys + i);
      __builtin_prefetch(next + decays + (decays_by_channel ? i : 0));
    }
    __builtin_prefetch(next + update.values + channel);
  }

  Tensor q_, k_, v_, time_;
  std::optional<Tensor> beta_;
  Store cache_;
  Tensor out_;
  Floats (*advance_)(const float*, float*, int, const Token&);
};

}  // namespace

std::unique_ptr<Op> convolve_op(Tensor x, std::vector<float> kernel, Store cache, int ring_size,
                                std::vector<Tensor> parts) {
  return std::make_unique<ConvolveOp>(x, std::move(kernel), cache, ring_size, std::move(parts));
}

std::unique_ptr<Op> recur_op(std::vector<Tensor> inputs, Recurrence recurrence, Store cache,
                             Tensor out) {
  return std::make_unique<RecurOp>(std::move(inputs), std::move(recurrence), cache, out);
}

}  // namespace greenroom::ISA
