cmake_minimum_required(VERSION 3.21)
project(dgjit VERSION 0.1.0 LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
find_path(CUDA_INCLUDE_DIR cuda.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include REQUIRED)

function(embed symbol folder)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${folder}/*")
  add_custom_command(
    OUTPUT ${symbol}.c
    COMMAND ${CMAKE_COMMAND} -DSYMBOL=${symbol} -DFOLDER=${PROJECT_SOURCE_DIR}/${folder} -DOUTPUT=${symbol}.c -P
            ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    DEPENDS ${files} cmake/Embed.cmake)
endfunction()
embed(embedded_templates kernel_templates)
embed(embedded_device_profiles cache/devices)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/base/*.c src/ops/*.c src/jit/*.c src/runtime/*.c)
add_library(dgjit_internal STATIC ${library_sources} embedded_templates.c embedded_device_profiles.c)
target_include_directories(dgjit_internal PUBLIC include src kernel_templates)
target_include_directories(dgjit_internal SYSTEM PUBLIC ${CUDA_INCLUDE_DIR})
target_compile_definitions(dgjit_internal PUBLIC _GNU_SOURCE DGJIT_VERSION="${PROJECT_VERSION}")
target_compile_options(dgjit_internal PUBLIC -Wall -Wextra -Wshadow -fno-strict-aliasing)
target_link_libraries(dgjit_internal PUBLIC PkgConfig::CJSON PkgConfig::XXHASH Threads::Threads ${CMAKE_DL_LIBS} m)
