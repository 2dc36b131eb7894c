# Stand-ins for the toolchain tests, laid out like toolkits: stubs/NAME/lib/LIBRARY.
function(add_stub name source library soversion)
  add_library(stub_${name} SHARED ${source})
  set_target_properties(stub_${name} PROPERTIES OUTPUT_NAME ${library} SOVERSION ${soversion}
                                                C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${name}/lib)
  target_compile_definitions(stub_${name} PRIVATE ${ARGN})
  add_dependencies(test_toolchain stub_${name})
endfunction()

add_stub(cuda_11_8 nvrtc.c nvrtc 11 STUB_MAJOR=11 STUB_MINOR=8)
add_stub(cuda_12_4 nvrtc.c nvrtc 12 STUB_MAJOR=12 STUB_MINOR=4)
add_stub(cuda_13_1 nvrtc.c nvrtc 13 STUB_MAJOR=13 STUB_MINOR=1)
add_stub(driver driver.c cuda 1)
