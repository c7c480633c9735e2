# Build settings and compiler flags. Each setting is a CMake variable or, since pip passes those
# through, an environment variable of the same name.
function(setting name default help)
  if(DEFINED ENV{${name}})
    set(${name} "$ENV{${name}}" CACHE STRING "${help}" FORCE)
  else()
    set(${name} "${default}" CACHE STRING "${help}")
  endif()
endfunction()

setting(FASTDEPLOY_CUDA AUTO "Build the CUDA kernels: ON, OFF, or AUTO for where nvcc is found")
setting(FASTDEPLOY_CUDA_ARCHS "" "Such as 80;90. Default: the cards present, else sm_80, sm_90 and PTX")
setting(FASTDEPLOY_PADDLE AUTO "Build the Paddle binding: ON, OFF, or AUTO for where Paddle is found")
setting(FASTDEPLOY_WERROR OFF "Treat warnings as errors")
setting(FASTDEPLOY_EMULATOR OFF "Also build the CUDA emulator, for tests")
setting(FASTDEPLOY_SANITIZE OFF "Build with AddressSanitizer and UndefinedBehaviorSanitizer")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# A contracted multiply-add rounds differently, and a seed must give one token on every device.
set(cxx_flags -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-semantic-interposition
  -Wall -Wextra -Wno-missing-field-initializers -Wno-unknown-pragmas -Wno-psabi)
set(cuda_flags -fmad=false -Xcompiler=-Wall,-Wno-unknown-pragmas)
if(FASTDEPLOY_WERROR)
  list(APPEND cxx_flags -Werror)
  list(APPEND cuda_flags -Werror=all-warnings -Xcompiler=-Werror)
endif()
if(FASTDEPLOY_SANITIZE)
  list(APPEND cxx_flags -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -Og -g1)
  add_link_options(-fsanitize=address,undefined)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>" "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
