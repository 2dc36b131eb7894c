add_library(cost_timings STATIC timings.c)
target_include_directories(cost_timings PUBLIC ..)
target_link_libraries(cost_timings PUBLIC dgjit_harness)
target_link_libraries(test_gemm_picks PRIVATE cost_timings)

# The fit has the library's own formulas, compiled once more so that their constants are variables.
file(GLOB formulas CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/ops/gemm/cost*.c)
add_executable(fit_cost_model fit.c fit_constants.c fit_network.c ${formulas})
target_compile_options(fit_cost_model PRIVATE -fno-math-errno)
target_compile_definitions(fit_cost_model PRIVATE COST_CONSTANTS_VARY)
target_link_libraries(fit_cost_model PRIVATE cost_timings)
