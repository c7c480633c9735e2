#pragma once

#include <pybind11/pybind11.h>

namespace fd {

// Adds `Binding` and the CPU settings to a module.
void bind_dlpack(pybind11::module_& module);

}  // namespace fd
