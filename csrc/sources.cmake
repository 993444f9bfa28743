# The pool without its bindings, for the extension and for the native tests.
set(SHMPOOL_SOURCES os memory heap ledger segment backing private_pages membership pool spare)
list(TRANSFORM SHMPOOL_SOURCES REPLACE ".+" "${CMAKE_CURRENT_LIST_DIR}/\\0.cpp")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options(-Wall -Wextra)
