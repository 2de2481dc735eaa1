// The Python side of lora.h.
#include "bindings.h"
#include "lora.h"

namespace greenroom::ISA {

void bind_lora(nb::module_& m, nb::class_<Program>& program) {
  nb::class_<Deltas>(m, "Deltas")
      .def("__init__",
           [](Deltas* self, Array ranks, Array a, Array b, int max_rank, int outputs, int inputs) {
             if (max_rank % kRankStep) throw std::invalid_argument("a rank is not padded");
             const int slots = ranks.size();
             Deltas deltas{nullptr, nullptr, nullptr, slots, max_rank, outputs, inputs};
             deltas.ranks = bytes_of<int32_t>(ranks, slots * sizeof(int32_t));
             deltas.a = bytes_of<float>(a, slots * deltas.a_floats() * sizeof(float));
             deltas.b = bytes_of<float>(b, slots * deltas.b_floats() * sizeof(float));
             new (self) Deltas(deltas);
           });
  program.def("adapted_linear", recorder(adapted_linear_op), "x"_a, "norm"_a.none(),
              "projections"_a, "deltas"_a, "residual"_a.none(), "scale"_a, "spare"_a.none());
}

}  // namespace greenroom::ISA
