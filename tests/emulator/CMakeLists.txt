# The module fastdeploy_emulator: the ops again, with their .cu files built by the host compiler.
set(kernel_sources ${cuda_sources} ${CMAKE_CURRENT_SOURCE_DIR}/faulty_kernels.cu
  ${CMAKE_CURRENT_SOURCE_DIR}/instructions.cu)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)

# Checks and glue take longer to optimise than to run. Headers here take the place of the product's
# own of the same name.
add_library(emulator_host OBJECT ${host_sources})
pybind11_add_module(fastdeploy_emulator NO_EXTRAS
  module.cc device.cc fiber.cc graph.cc memory.cc scheduler.cc tensor_cores.cc ${kernel_sources})
foreach(target emulator_host fastdeploy_emulator)
  target_include_directories(${target} BEFORE PRIVATE include .)
  target_compile_definitions(${target} PRIVATE FD_WITH_CUDA=1)
  target_precompile_headers(${target} PRIVATE ${slow_headers})
endforeach()
target_compile_options(emulator_host PRIVATE -O0 -fvisibility=hidden)
target_compile_options(fastdeploy_emulator PRIVATE $<IF:$<BOOL:${FASTDEPLOY_SANITIZE}>,-Og,-O1>
  -fno-strict-aliasing -fcf-protection=none)
set_source_files_properties(module.cc PROPERTIES COMPILE_OPTIONS "-O0;-fno-sanitize=all" SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(fastdeploy_emulator PRIVATE emulator_host dlpack_binding runtime_binding
  ${cpu_objects} Threads::Threads)
target_link_options(fastdeploy_emulator PRIVATE LINKER:-Bsymbolic)
set_target_properties(fastdeploy_emulator PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
