// The Python side of draft.h.
#include "bindings.h"
#include "draft.h"

namespace greenroom::ISA {

void bind_draft(nb::module_& m, nb::class_<Program>& program) {
  nb::class_<Ring>(m, "Ring").def(
      "__init__", [](Ring* self, Array data, int slots, int length, int width) {
        if (std::min({slots, length, width}) < 1) throw std::invalid_argument("a ring is empty");
        const size_t bytes = size_t(slots) * length * width * sizeof(float);
        new (self) Ring{bytes_of<float>(data, bytes), slots, length, width};
      });
  program.def("join", recorder(join_op))
      .def("fill", recorder(fill_op))
      .def("spread", recorder(spread_op))
      .def("write", recorder(write_op))
      .def("remember", recorder(remember_op))
      .def("recall", recorder(recall_op), "ring"_a, "offset"_a, "own"_a.none(), "out"_a);
}

}  // namespace greenroom::ISA
