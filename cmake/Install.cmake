# Install rules and the tarball. Every path in them is relative, so the installed tree can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/dgjit")
install(TARGETS dgjit_shared dgjit_static dgjit_cli EXPORT dgjit INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/dgjit TYPE INCLUDE)
install(DIRECTORY cache/manifests DESTINATION "${CMAKE_INSTALL_DATADIR}/dgjit")
install(DIRECTORY docs TYPE DOC)
install(FILES README.md CHANGELOG.md TYPE DOC OPTIONAL)
install(FILES python/extension/NOTICE TYPE DOC)

# The targets name no other package, so they are the whole of ours.
install(EXPORT dgjit NAMESPACE dgjit:: FILE dgjitConfig.cmake DESTINATION "${package_dir}")
write_basic_package_version_file(dgjitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/dgjitConfigVersion.cmake" DESTINATION "${package_dir}")

file(RELATIVE_PATH pkgconfig_to_include "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
function(dgjit_install_pkgconfig name)
  list(JOIN ARGN " " libraries)
  configure_file(cmake/dgjit.pc.in ${name}.pc @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/${name}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endfunction()
dgjit_install_pkgconfig(dgjit -ldgjit)
# A file of its own, since with `pkg-config --static` the linker would still choose libdgjit.so.
dgjit_install_pkgconfig(dgjit-static -l:libdgjit.a ${static_link_flags})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "dgjit-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "/\\\\.git/" "^${PROJECT_SOURCE_DIR}/build[^/]*/")
  include(CPack)
endif()
