cmake_minimum_required(VERSION 3.18)
project(greenroom LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: Greenroom will run on its slow reference back end.")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 20)

include(CheckCXXSourceCompiles)
check_cxx_source_compiles(
  "#include <atomic>\n#include <bit>\nint main() { std::atomic<int> a; a.notify_all(); return std::bit_cast<int>(0.0f); }"
  HAVE_CXX20)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT HAVE_CXX20 OR NOT Python_Development.Module_FOUND)
  message(WARNING "The kernels need C++20 and Python's headers: Greenroom will run on its slow reference back end.")
  return()
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS kernels/cpu/native/*.cpp)

# One whole module for each instruction set, so that no wide instruction can leak into code that
# another machine runs. Python picks among them at run time.
function(add_kernels isa)
  string(TOUPPER ${isa} upper)
  nanobind_add_module(_${isa} NOMINSIZE NOSTRIP ${sources})
  target_compile_definitions(_${isa} PRIVATE ISA=${isa} MODULE_NAME=_${isa} GREENROOM_${upper})
  # Contraction would let the compiler round differently in tiles of different shapes.
  target_compile_options(_${isa} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wno-psabi ${ARGN})
  target_link_libraries(_${isa} PRIVATE Threads::Threads)
  install(TARGETS _${isa} LIBRARY DESTINATION greenroom/kernels/cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()
