// The Python side of parallel.h.
#include "bindings.h"
#include "parallel.h"

namespace greenroom::ISA {
namespace {

// It keeps its scratch memory from one call to the next.
struct ExpertRunner {
  Step step;
};

void run(ExpertRunner& runner, Array x, Array chosen, const std::vector<Expert>& experts,
         Gating gating, Array results) {
  const size_t rows = chosen.shape(0), top_k = chosen.shape(1);
  const std::span<const int32_t> ids(bytes_of<int32_t>(chosen, rows * top_k * 4), rows * top_k);
  size_t used = 0;
  for (const int id : ids) {
    if (id < -1 || id >= int(experts.size())) throw std::out_of_range("there is no such expert");
    used += id >= 0;
  }
  const int width = experts.at(0).gate.inputs;
  const size_t row_bytes = round_up(width, kGroup) * sizeof(float);
  const Tensor from{bytes_of<float>(x, rows * row_bytes), width, false};
  const Tensor to{bytes_of<float>(results, used * row_bytes), width, false};
  const nb::gil_scoped_release released;
  const ThreadPool::Awake awake(runner.step.pool);
  run_experts(runner.step, from, ids, top_k, experts, gating, to);
}

}  // namespace

void bind_parallel(nb::module_& m, nb::class_<Program>& program) {
  nb::class_<ExpertRunner>(m, "ExpertRunner")
      .def(
          "__init__",
          [](ExpertRunner* self, ThreadPool& pool) {
            new (self) ExpertRunner{{pool, {}, {}, {}, {}}};
          },
          nb::keep_alive<1, 2>())
      .def("run", run);
  program.def("clear", recorder(clear_op))
      .def("embed_part", recorder(embed_part_op))
      .def("stripe_attention", recorder(stripe_attention_op))
      .def("route", recorder(route_op))
      .def("mix_experts", recorder(mix_experts_op), "results"_a, "choices"_a, "residual"_a.none(),
           "scale"_a, "out"_a);
}

}  // namespace greenroom::ISA
