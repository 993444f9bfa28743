cmake_minimum_required(VERSION 3.18...3.30)
project(shmpool LANGUAGES NONE)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "shmpool runs only on Linux; on ${CMAKE_SYSTEM_NAME}, use torch without it.")
endif()

enable_language(CXX)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__GLIBC__ features.h SHMPOOL_HAS_GLIBC)
if(NOT SHMPOOL_HAS_GLIBC)
  message(FATAL_ERROR "shmpool needs glibc; on musl, as in Alpine, use torch without it.")
endif()

include(csrc/sources.cmake)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
file(GLOB SHMPOOL_BINDINGS CONFIGURE_DEPENDS csrc/interpreter/*.cpp csrc/codec/*.cpp csrc/bindings/*.cpp)
pybind11_add_module(_core ${SHMPOOL_BINDINGS} ${SHMPOOL_SOURCES})
# pybind11 is slow to compile, so the files that use it are compiled as one unit.
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(${SHMPOOL_SOURCES} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(_core PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _core DESTINATION shmpool/_base)

option(SHMPOOL_PORTABLE "Depend on neither the compiler's libstdc++ nor its folder" OFF)
if(SHMPOOL_PORTABLE)
  target_link_options(_core PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
  # Modules that share pybind11's state pass C++ exceptions around, and so need one libstdc++.
  target_compile_definitions(_core PRIVATE PYBIND11_COMPILER_TYPE="shmpool")
  install(CODE [[file(RPATH_REMOVE
    FILE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/shmpool/_base/$<TARGET_FILE_NAME:_core>")]])
endif()
