// The Python side of recurrent.h.
#include "bindings.h"
#include "recurrent.h"

namespace greenroom::ISA {

void bind_recurrent(nb::module_& m, nb::class_<Program>& program) {
  using List = std::vector<float>;
  nb::class_<Update>(m, "Update").def(nb::init<int, int, int, int, int>());
  nb::class_<Recurrence>(m, "Recurrence")
      .def(nb::init<int, int, int, int, bool, Update, int, float, List, List, List>());
  program.def("convolve", recorder(convolve_op)).def("recur", recorder(recur_op));
}

}  // namespace greenroom::ISA
