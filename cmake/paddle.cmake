# The Paddle binding, where there is a Paddle to build against. Sets paddle_build for the record.
if(NOT FASTDEPLOY_PADDLE)
  return()
endif()

execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/find_paddle.py
  OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
if(NOT found)
  if(NOT FASTDEPLOY_PADDLE STREQUAL AUTO)
    message(FATAL_ERROR "FASTDEPLOY_PADDLE=${FASTDEPLOY_PADDLE}, but ${Python_EXECUTABLE} has no Paddle")
  endif()
  message(STATUS "Paddle not found: building for NumPy, PyTorch and CuPy arrays only")
  return()
endif()
list(POP_FRONT found paddle_root paddle_build)
message(STATUS "Building against ${paddle_build} in ${paddle_root}")

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("#include <string>\nstatic_assert(_GLIBCXX_USE_CXX11_ABI);\nint main() {}" has_cxx11_abi)
if(NOT has_cxx11_abi)
  message(FATAL_ERROR "Paddle uses the C++11 ABI. Remove -D_GLIBCXX_USE_CXX11_ABI=0 from CXXFLAGS")
endif()

pybind11_add_module(paddle_ops NO_EXTRAS
  csrc/bindings/paddle_module.cc csrc/bindings/paddle_custom_op.cc csrc/bindings/paddle_stream.cc)
# Long to optimise, and its calls are lost in the cost of Paddle's executor.
set_source_files_properties(csrc/bindings/paddle_custom_op.cc PROPERTIES COMPILE_OPTIONS -O1)
target_include_directories(paddle_ops SYSTEM PRIVATE ${paddle_root}/include)
# No search path is recorded for libpaddle: `import paddle` has loaded it by the time this module is.
target_link_libraries(paddle_ops PRIVATE runtime_binding fastdeploy_kernels ${paddle_root}/base/libpaddle.so)
target_link_options(paddle_ops PRIVATE LINKER:--no-as-needed)
if(with_cuda AND paddle_build MATCHES "^paddlepaddle-gpu")
  set_source_files_properties(csrc/bindings/paddle_stream.cc PROPERTIES COMPILE_DEFINITIONS PADDLE_WITH_CUDA)
  list(TRANSFORM CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES APPEND /cccl OUTPUT_VARIABLE cccl_include)
  target_include_directories(paddle_ops SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${cccl_include})
endif()
install(TARGETS paddle_ops DESTINATION fastdeploy_native)
