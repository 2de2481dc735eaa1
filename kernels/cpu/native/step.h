// What one model step works on, and the ops that a recording is made of.
#pragma once

#include <climits>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "matrix.h"
#include "pool.h"

namespace greenroom::ISA {

struct Sampler;

// The positions start .. start + count of one sequence. The last `outputs` of them get logits.
struct Span {
  std::span<const int32_t> tokens;
  std::vector<std::span<const int32_t>> block_tables;  // one for each cache group
  int start, count, outputs;
  const Sampler* sampler;               // null in an encoder
  std::span<const int32_t> masks = {};  // a grammar's, for the last positions, one after another
  int second_segment = INT_MAX;         // the position at which the second text of a pair begins
  int guesses = 0;           // of its last positions. The next span may begin at any of them
  int slot = 0;              // its sequence's, for ops that keep something of each that is running
  int first_remembered = 0;  // rings hold nothing of the positions before this
  int first_row = 0;
  int adapter = -1;  // the slot of its LoRA adapter, if it has one
};

struct Row {
  const Span* span;
  int position;
};

// Activations with a symbolic row count. Rows are padded with zeros to a whole number of groups,
// and every op keeps that true.
struct Tensor {
  float* data;
  int width;
  bool output_rows_only;

  size_t stride() const { return round_up(width, kGroup); }
  float* row(size_t index) const { return data + index * stride(); }
};

// Memory that lasts for one op. It keeps the largest size asked of it, so a warm step allocates
// none.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    const size_t lines = (count * sizeof(T) + kCacheLine - 1) / kCacheLine;
    if (lines > capacity_) lines_.reset(new Line[capacity_ = lines + lines / 2]);
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };
  std::unique_ptr<Line[]> lines_;
  size_t capacity_ = 0;
};

struct Step {
  ThreadPool& pool;
  std::vector<Span> spans;
  std::vector<Row> rows;
  std::vector<int> output_rows;  // indices into `rows`
  Scratch scratch[3];

  int num_rows(const Tensor& t) const {
    return t.output_rows_only ? output_rows.size() : rows.size();
  }
};

// Work on a single row takes about a microsecond, too little to hand to another thread.
constexpr int kRowsPerTask = 4;

struct Op {
  virtual ~Op() = default;
  virtual void run(Step& step) const = 0;
};

}  // namespace greenroom::ISA
