# Builds the package fastdeploy_native: one library of ops and kernels, and a module for each
# binding. The build folder has the installed layout, so it can go on PYTHONPATH as it is.
cmake_minimum_required(VERSION 3.26)
project(fastdeploy_ops LANGUAGES CXX)

# The kernels use GCC's vector extensions, and the thread pool and the linking are Linux's.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  message(FATAL_ERROR "fastdeploy-ops builds only with GCC on Linux, and this is "
    "${CMAKE_CXX_COMPILER_ID} on ${CMAKE_SYSTEM_NAME}. On Linux, install g++ and set CXX=g++")
endif()

include(cmake/options.cmake)
include(cmake/cuda.cmake)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT pybind11_DIR)
  execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
    OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fastdeploy_native)
set(CMAKE_INSTALL_RPATH $ORIGIN)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
# As an RPATH, since a RUNPATH would hide the interpreter's own path. Under conda we would then load
# the system's libstdc++, which is too old for the libraries that are imported after us.
add_link_options(LINKER:--disable-new-dtags)
include_directories(csrc)

# A file's name says how it is compiled, so a new op needs no line here.
file(GLOB host_sources CONFIGURE_DEPENDS csrc/core/*.cc csrc/ops/*/*.cc)
list(FILTER host_sources EXCLUDE REGEX "_(cpu|simd)\\.cc$")
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cc csrc/ops/*/*_cpu.cc)
file(GLOB simd_sources CONFIGURE_DEPENDS csrc/ops/*/*_simd.cc)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu csrc/ops/*/*.cu)

# This pass of GCC's would undo the order of the steps in exact_exp2, which then takes half as long again.
set_source_files_properties(csrc/ops/sampling/sampling_simd.cc PROPERTIES COMPILE_OPTIONS -fno-tree-ter)

# Most files are small, and these headers take longer to compile than the rest of such a file.
set(slow_headers <algorithm> <cmath> <memory> <optional> <span> <stdexcept> <string> <vector>)

add_library(cpu_kernels OBJECT ${cpu_sources} ${simd_sources})
target_precompile_headers(cpu_kernels PRIVATE ${slow_headers})
target_compile_definitions(cpu_kernels PRIVATE FD_ISA=kPortable)
set(cpu_objects $<TARGET_OBJECTS:cpu_kernels>)

# Of an inline function's copies the linker keeps the first, so objects go in rising order of
# instruction set, after all portable code.
function(add_isa name enumerator)
  add_library(${name}_kernels OBJECT ${simd_sources})
  target_precompile_headers(${name}_kernels PRIVATE ${slow_headers})
  string(TOUPPER ${name} macro)
  target_compile_definitions(${name}_kernels PRIVATE FD_ISA=${enumerator} FD_${macro}=1)
  target_compile_options(${name}_kernels PRIVATE -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt ${ARGN})
  set(cpu_objects ${cpu_objects} $<TARGET_OBJECTS:${name}_kernels> PARENT_SCOPE)
endfunction()
if(simd_sources AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_isa(avx2 kAvx2)
  add_isa(avx512 kAvx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
# CMake counts a precompiled header among its target's objects.
list(TRANSFORM cpu_objects REPLACE "(.+)" "$<FILTER:\\1,INCLUDE,[.]o$>")

add_library(fastdeploy_kernels SHARED ${host_sources})
target_precompile_headers(fastdeploy_kernels PRIVATE ${slow_headers})
target_compile_definitions(fastdeploy_kernels PRIVATE FD_WITH_CUDA=$<BOOL:${with_cuda}>)
target_link_libraries(fastdeploy_kernels PRIVATE ${cpu_objects} Threads::Threads)
target_sources(fastdeploy_kernels PRIVATE "$<IF:$<BOOL:${with_cuda}>,${cuda_sources},csrc/cuda/absent.cc>")
target_link_options(fastdeploy_kernels PRIVATE LINKER:-Bsymbolic-functions)

# Several modules link each of these.
foreach(name dlpack runtime)
  add_library(${name}_binding OBJECT csrc/bindings/${name}.cc)
  target_link_libraries(${name}_binding PUBLIC pybind11::module)
  target_compile_options(${name}_binding PRIVATE $<$<BOOL:${FASTDEPLOY_SANITIZE}>:-O0>)
  set_target_properties(${name}_binding PROPERTIES CXX_VISIBILITY_PRESET hidden)
endforeach()

pybind11_add_module(dlpack NO_EXTRAS $<TARGET_OBJECTS:dlpack_binding>)
target_link_libraries(dlpack PRIVATE runtime_binding fastdeploy_kernels)
install(TARGETS fastdeploy_kernels dlpack DESTINATION fastdeploy_native)

include(cmake/paddle.cmake)

configure_file(cmake/native_init.py.in fastdeploy_native/__init__.py @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/fastdeploy_native/__init__.py DESTINATION fastdeploy_native)
install(FILES cmake/fastdeploy_ops_home.pth DESTINATION .)

if(FASTDEPLOY_EMULATOR)
  add_subdirectory(tests/emulator)
endif()
