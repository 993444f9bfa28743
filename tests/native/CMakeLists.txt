cmake_minimum_required(VERSION 3.18...3.30)
project(shmpool_native_tests LANGUAGES CXX)

set(SHMPOOL_CSRC "${CMAKE_CURRENT_SOURCE_DIR}/../../csrc" CACHE PATH "The sources under test")
# Most of the time goes into the standard headers, which a unity build reads once.
option(CMAKE_UNITY_BUILD "Compile each target as one file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
include(${SHMPOOL_CSRC}/sources.cmake)
# Fortified calls have other names, which --wrap would miss.
add_compile_options(-g1 -Werror -U_FORTIFY_SOURCE)
link_libraries(pthread ${CMAKE_DL_LIBS})

# What needs torch or Python is tested from Python.
list(FILTER SHMPOOL_SOURCES EXCLUDE REGEX "/torch_hook\\.cpp$")

function(wrap target)
  list(TRANSFORM ARGN PREPEND "LINKER:--wrap=")
  target_link_options(${target} PRIVATE ${ARGN})
endfunction()

function(sanitized target sanitizers)
  file(GLOB tests CONFIGURE_DEPENDS ${ARGN})
  add_executable(${target} ${SHMPOOL_SOURCES} ${tests} main.cpp)
  target_compile_options(${target} PRIVATE -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  target_link_options(${target} PRIVATE -fsanitize=${sanitizers})
endfunction()

set(failing_calls memfd_create mkostemp unlink open fcntl fstat read pread fallocate mmap syscall
    mprotect madvise getrlimit)
sanitized(asan address,undefined *_test.cpp)
wrap(asan ${failing_calls})

# Under an emulator, ASan takes seconds to start and to fork.
if(CMAKE_CROSSCOMPILING)
  sanitized(ubsan undefined *_test.cpp)
  wrap(ubsan ${failing_calls})
  target_compile_options(ubsan PRIVATE -O1)
endif()

list(FILTER SHMPOOL_SOURCES EXCLUDE REGEX "/strided\\.cpp$")
sanitized(tsan thread thread_test.cpp arena_test.cpp housekeeping_test.cpp)

# The pool calls back at every basic block, which is where the soak kills it.
list(FILTER SHMPOOL_SOURCES EXCLUDE REGEX "/(worker_memory/[^/]*|(libc_heap|housekeeping)\\.cpp)$")
add_library(traced OBJECT ${SHMPOOL_SOURCES})
target_compile_options(traced PRIVATE -O1 -fsanitize-coverage=trace-pc)
add_executable(soak soak.cpp fate.cpp $<TARGET_OBJECTS:traced>)
wrap(soak pthread_mutex_trylock pthread_mutex_timedlock pthread_mutex_unlock
     pthread_mutex_consistent fallocate)
