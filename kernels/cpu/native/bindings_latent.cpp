// PLACEHOLDER
#include "bindings.h"

namespace greenroom::ISA {

void bind_latent(nb::module_& m, nb::class_<Program>& program) {}

}  // namespace greenroom::ISA
