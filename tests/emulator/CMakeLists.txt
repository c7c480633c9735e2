# The module fastdeploy_emulator: the ops again, with their .cu files built by the host compiler.
set(kernel_sources ${cuda_sources} ${CMAKE_CURRENT_SOURCE_DIR}/faulty_kernels.cu)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)

pybind11_add_module(fastdeploy_emulator NO_EXTRAS
  module.cc device.cc fiber.cc memory.cc scheduler.cc ${host_sources} ${kernel_sources})
target_precompile_headers(fastdeploy_emulator PRIVATE ${slow_headers})
# Headers here take the place of the product's own of the same name.
target_include_directories(fastdeploy_emulator BEFORE PRIVATE include .)
target_compile_definitions(fastdeploy_emulator PRIVATE FD_WITH_CUDA=1)
target_compile_options(fastdeploy_emulator PRIVATE -O1 -fno-strict-aliasing -fcf-protection=none)
target_link_libraries(fastdeploy_emulator PRIVATE dlpack_binding ${cpu_objects} Threads::Threads)
target_link_options(fastdeploy_emulator PRIVATE LINKER:-Bsymbolic)
set_target_properties(fastdeploy_emulator PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# Glue that is neither hot nor under test, and the slowest file to compile.
set_source_files_properties(module.cc PROPERTIES COMPILE_OPTIONS "-O0;-fno-sanitize=all" SKIP_PRECOMPILE_HEADERS ON)
