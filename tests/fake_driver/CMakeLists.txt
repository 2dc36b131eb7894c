add_library(fake_driver SHARED fake_driver.c fake_tensor_map.c)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 C_VISIBILITY_PRESET default)
target_include_directories(fake_driver PRIVATE .. ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(fake_driver SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})

# An object library, so that its embedded_templates is found before the library's.
add_library(toy_operator OBJECT toy_operator.c)
target_link_libraries(toy_operator PRIVATE test_support)

# A program that links to the fake gets it from dlopen("libcuda.so.1") too, even beside a real driver.
foreach(test IN ITEMS calls contexts launch_limits threads user_jit warm_call)
  target_link_libraries(test_runtime_${test} PRIVATE toy_operator fake_driver)
endforeach()
foreach(test IN ITEMS test_runtime_exports test_runtime_replay test_gemm_plans test_tuned_calls
                      test_runtime_fault_threads test_layer_plans test_model_real_calls)
  target_link_libraries(${test} PRIVATE fake_driver)
endforeach()

foreach(function IN ITEMS malloc calloc realloc getenv vsnprintf source_from_spec)
  target_link_options(test_runtime_warm_call PRIVATE LINKER:--wrap=${function})
endforeach()
target_link_options(test_runtime_no_driver PRIVATE LINKER:--wrap=dlopen)

add_library(fake_driver_probe MODULE probe.c)
set_target_properties(fake_driver_probe PROPERTIES C_VISIBILITY_PRESET default)
target_include_directories(fake_driver_probe PRIVATE ..)
target_include_directories(fake_driver_probe SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
target_link_libraries(fake_driver_probe PRIVATE fake_driver)
