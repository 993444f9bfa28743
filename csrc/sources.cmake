# The pool without the code that calls Python, for the extension and for the native tests.
file(GLOB SHMPOOL_SOURCES CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*/*.cpp)
list(FILTER SHMPOOL_SOURCES EXCLUDE REGEX "/(interpreter|codec|bindings)/[^/]*$")
include_directories(${CMAKE_CURRENT_LIST_DIR})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options(-Wall -Wextra)
