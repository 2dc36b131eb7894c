# Part of dgjit's build, and a project of its own against an installed dgjit.
cmake_minimum_required(VERSION 3.21)
project(dgjit_examples LANGUAGES C)
if(NOT TARGET dgjit::dgjit)
  find_package(dgjit REQUIRED)
endif()

# Takes the headers, but does not link to the library.
add_executable(example_engine engine.c gpu_memory.c)
target_include_directories(example_engine PRIVATE $<TARGET_PROPERTY:dgjit::dgjit,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(example_engine PRIVATE ${CMAKE_DL_LIBS} m)
set_target_properties(example_engine PROPERTIES OUTPUT_NAME engine)
add_dependencies(example_engine dgjit::dgjit)

add_executable(example_custom_kernel custom_kernel.c gpu_memory.c)
target_link_libraries(example_custom_kernel PRIVATE dgjit::dgjit ${CMAKE_DL_LIBS})
set_target_properties(example_custom_kernel PROPERTIES OUTPUT_NAME custom_kernel)

find_package(Threads REQUIRED)
add_executable(example_mega_moe mega_moe.c gpu_memory.c)
target_link_libraries(example_mega_moe PRIVATE dgjit::dgjit Threads::Threads ${CMAKE_DL_LIBS} m)
set_target_properties(example_mega_moe PROPERTIES OUTPUT_NAME mega_moe)

if(DGJIT_BUILD_TESTS)
  enable_testing()
  add_test(NAME example_engine COMMAND example_engine $<TARGET_FILE:dgjit::dgjit>)
  add_test(NAME example_custom_kernel COMMAND example_custom_kernel ${CMAKE_CURRENT_SOURCE_DIR}/transpose.cu)
  add_test(NAME example_mega_moe COMMAND example_mega_moe)
  set_tests_properties(
    example_engine example_custom_kernel example_mega_moe
    PROPERTIES LABELS gpu RESOURCE_LOCK gpu SKIP_RETURN_CODE 77
               ENVIRONMENT DG_JIT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
endif()
