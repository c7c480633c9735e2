#include "bindings/dlpack.h"

PYBIND11_MODULE(dlpack, module) { fd::bind_dlpack(module); }
