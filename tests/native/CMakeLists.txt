cmake_minimum_required(VERSION 3.18...3.30)
project(shmpool_native_tests LANGUAGES CXX)

set(SHMPOOL_CSRC "${CMAKE_CURRENT_SOURCE_DIR}/../../csrc" CACHE PATH "The sources under test")
include(${SHMPOOL_CSRC}/sources.cmake)
# Fortified calls have other names, which --wrap would miss.
add_compile_options(-O1 -g1 -Werror -U_FORTIFY_SOURCE)
link_libraries(pthread ${CMAKE_DL_LIBS})

function(wrap target)
  list(TRANSFORM ARGN PREPEND "LINKER:--wrap=")
  target_link_options(${target} PRIVATE ${ARGN})
endfunction()

function(sanitized target sanitizers)
  add_executable(${target} main.cpp ${ARGN} ${SHMPOOL_SOURCES})
  target_compile_options(${target} PRIVATE -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  target_link_options(${target} PRIVATE -fsanitize=${sanitizers})
endfunction()

sanitized(asan address,undefined heap_test.cpp pool_test.cpp process_test.cpp thread_test.cpp fault_test.cpp)
wrap(asan memfd_create mkostemp unlink open fcntl read pread fallocate mmap mremap mprotect madvise getrlimit)

sanitized(tsan thread thread_test.cpp)

# The pool calls back at every basic block, which is where the soak kills it.
add_library(traced OBJECT ${SHMPOOL_SOURCES})
target_compile_options(traced PRIVATE -fsanitize-coverage=trace-pc)
add_executable(soak soak.cpp fate.cpp $<TARGET_OBJECTS:traced>)
wrap(soak pthread_mutex_trylock pthread_mutex_timedlock pthread_mutex_unlock pthread_mutex_consistent fallocate)
