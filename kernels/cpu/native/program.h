// A recorded model: its ops, replayed in order for each step, and then sampling.
#pragma once

#include "sampler.h"
#include "step.h"

namespace greenroom::ISA {

class Program {
 public:
  Program(ThreadPool& pool, int max_rows, int max_output_rows)
      : step_{pool, {}, {}, {}, {}}, max_rows_(max_rows), max_output_rows_(max_output_rows) {}

  void append(std::unique_ptr<Op> op) { ops_.push_back(std::move(op)); }
  void set_logits(Tensor logits) { logits_ = logits; }

  size_t size() const { return ops_.size(); }

  // Runs some of the ops. A step that leaves for another process is run in such parts.
  void run_part(std::vector<Span> spans, size_t first, size_t end);

  // Runs the rest, and gives one result for each output row, or none if it has no logits.
  std::vector<Sampled> run(std::vector<Span> spans, size_t first = 0);

  // An encoder's step. Nothing is sampled: the results stay in the last op's tensor.
  void encode(std::vector<Span> spans);

 private:
  void lay_out(std::vector<Span> spans);
  void check(const Span& span) const;
  void check_ids(const Span& span) const;

  std::vector<std::unique_ptr<Op>> ops_;
  Tensor logits_{};
  Step step_;
  size_t max_rows_, max_output_rows_;
};

}  // namespace greenroom::ISA
