add_library(cost_timings STATIC timings.c)
target_include_directories(cost_timings PUBLIC ..)
target_link_libraries(cost_timings PUBLIC dgjit_harness)
target_link_libraries(test_gemm_picks PRIVATE cost_timings)

# The fit has the library's own cost.c, compiled once more so that its constants are variables.
add_executable(fit_cost_model fit.c ${PROJECT_SOURCE_DIR}/src/ops/gemm/cost.c
                              ${PROJECT_SOURCE_DIR}/src/ops/gemm/cost_steps.c)
target_compile_definitions(fit_cost_model PRIVATE COST_CONSTANTS_VARY)
target_link_libraries(fit_cost_model PRIVATE cost_timings)
