cmake_minimum_required(VERSION 3.18)
project(opscope LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(OPSCOPE_WERROR "Treat warnings as errors" OFF)
option(OPSCOPE_STRESS "Build the core's stress tests in place of the Python modules" OFF)
set(OPSCOPE_SANITIZER "" CACHE STRING "Build under this sanitizer")

add_compile_options(-Wall -Wextra $<$<BOOL:${OPSCOPE_WERROR}>:-Werror>)
if(OPSCOPE_SANITIZER)
  add_compile_options(-fsanitize=${OPSCOPE_SANITIZER} -fno-sanitize-recover=all -g -O1)
  add_link_options(-fsanitize=${OPSCOPE_SANITIZER})
else()
  # A light step finds our code cold, and each stub is one more cache miss.
  add_compile_options(-fno-plt)
  # Counting a tensor goes through three files. Inlining across them saves a fifth of its cost.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION LANGUAGES C CXX)
endif()
find_package(Threads REQUIRED)

file(GLOB core_sources CONFIGURE_DEPENDS core/*.cpp gpu/*.cpp)
add_library(core OBJECT ${core_sources})
target_include_directories(core PUBLIC . ../src/opscope/recording/probes/torch)
target_link_libraries(core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(OPSCOPE_STRESS)
  add_executable(stress tests/stress.cpp)
  target_link_libraries(stress PRIVATE core)
  add_library(stand_in_cuda SHARED tests/stand_in_cuda.cpp)
  target_include_directories(stand_in_cuda PRIVATE .)
  add_executable(gpu_stress tests/gpu_stress.cpp)
  target_link_libraries(gpu_stress PRIVATE core stand_in_cuda)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(Python_SOABI MATCHES "^cpython-[0-9]+t")
  message(FATAL_ERROR "opscope does not support free-threaded Python, because its probes rely on the "
                      "interpreter's lock. Install it for the usual build of Python.")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS python/*.cpp python/*.c)
Python_add_library(_native MODULE WITH_SOABI ${binding_sources})
target_link_libraries(_native PRIVATE core)

target_precompile_headers(_native PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${CMAKE_CURRENT_SOURCE_DIR}/python/binding.h>")
install(TARGETS _native DESTINATION opscope)

add_subdirectory(importer)
