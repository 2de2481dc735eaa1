// The latent ops, as Python records them.
#include "bindings.h"
#include "latent.h"

namespace greenroom::ISA {

void bind_latent(nb::module_& m, nb::class_<Program>& program) {
  using MaybeEntries = std::optional<Entries>;
  nb::class_<Entries>(m, "Entries").def(nb::init<Store, int, int>());
  nb::class_<Turning>(m, "Turning").def(nb::init<Tensor, int, bool>());
  nb::class_<LatentLayer>(m, "LatentLayer")
      .def(nb::init<int, float, std::vector<float>, MaybeEntries, MaybeEntries, int,
                    std::optional<Tensor>>(),
           "heads"_a, "scale"_a, "sinks"_a, "recent"_a.none(), "lasting"_a.none(), "first_key"_a,
           "log_weights"_a.none());
  program.def("turn", recorder(turn_op))
      .def("by_head", recorder(by_head_op))
      .def("write_entries", recorder(write_entries_op), "x"_a, "norm"_a.none(), "turning"_a.none(),
           "entries"_a)
      .def("select_entries", recorder(select_entries_op))
      .def("latent_attention", recorder(latent_attention_op), "queries"_a, "rest"_a.none(),
           "selection"_a.none(), "layer"_a, "out"_a)
      .def("group_rotation", recorder(group_rotation_op))
      .def("compress", recorder(compress_op))
      .def("repeat", recorder(repeat_op))
      .def("mixing", recorder(mixing_op))
      .def("read_streams", recorder(read_streams_op))
      .def("write_streams", recorder(write_streams_op))
      .def("by_token", recorder(by_token_op));
}

}  // namespace greenroom::ISA
