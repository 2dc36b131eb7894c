pkg_check_modules(DGJIT_CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PUBLIC TEST_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                                               TEST_BUILD_DIR="${PROJECT_BINARY_DIR}")
target_link_libraries(test_support PUBLIC dgjit_harness dgjit_model PkgConfig::DGJIT_CMOCKA)

# One program for each file. A program that cannot run on this machine exits with 77.
function(add_test_program target source label)
  cmake_path(GET source STEM name)
  add_executable(${target} ${source})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name})
  target_link_libraries(${target} PRIVATE ${ARGN} test_support)
  add_test(NAME ${target} COMMAND ${target} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(${target} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77 TIMEOUT 1800
                                            ENVIRONMENT DG_JIT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
endfunction()

# What the sanitized builds need.
add_custom_target(host_tests)
add_custom_target(thread_tests)

file(GLOB host_tests CONFIGURE_DEPENDS test_*.c)
foreach(source IN LISTS host_tests)
  cmake_path(GET source STEM name)
  add_test_program(${name} ${source} host)
  add_dependencies(host_tests ${name})
  if(name MATCHES thread)
    set_property(TEST ${name} APPEND PROPERTY LABELS threads)
    add_dependencies(thread_tests ${name})
  endif()
endforeach()

# Its time goes to NVRTC, which sanitizers cannot look into. It is the longest test, so it starts first.
set_tests_properties(test_kernel_variants PROPERTIES LABELS kernels COST 1000)

target_link_options(test_cache_faults PRIVATE
                    LINKER:--wrap=open,--wrap=write,--wrap=fsync,--wrap=close,--wrap=rename,--wrap=fcntl)
add_subdirectory(stubs)

if(DGJIT_INSTALL)
  foreach(case IN ITEMS symbols install tarball fetch_content)
    add_test(NAME package_${case} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/package/check" ${case} "${PROJECT_BINARY_DIR}")
    set_tests_properties(package_${case} PROPERTIES LABELS package)
  endforeach()
endif()

file(GLOB gpu_support_sources CONFIGURE_DEPENDS gpu/support/*.c)
if(gpu_support_sources)
  add_library(gpu_test_support STATIC ${gpu_support_sources})
  target_link_libraries(gpu_test_support PUBLIC test_support)
endif()
file(GLOB gpu_tests CONFIGURE_DEPENDS gpu/test_*.c)
foreach(source IN LISTS gpu_tests)
  cmake_path(GET source STEM name)
  add_test_program(gpu_${name} ${source} gpu $<TARGET_NAME_IF_EXISTS:gpu_test_support>)
  set_target_properties(gpu_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY gpu)
  set_tests_properties(gpu_${name} PROPERTIES RESOURCE_LOCK gpu)
endforeach()

if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/fake_driver/CMakeLists.txt")
  add_subdirectory(fake_driver)
endif()

foreach(test IN ITEMS test_cli test_cli_cache test_cli_model test_runtime_replay test_cli_warmup test_cli_tune
                     test_toolchain test_model_real_calls)
  add_dependencies(${test} dgjit_cli)
endforeach()
add_dependencies(test_escapes dgjit_cli)
add_dependencies(test_readme dgjit_cli)
add_dependencies(test_cli fake_driver)
add_dependencies(test_abi dgjit_shared)
add_subdirectory(fuzz)
