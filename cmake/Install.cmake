# Install rules and the tarball. Every path in them is relative, so the installed tree can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/dgjit")
install(TARGETS dgjit_shared dgjit_cli EXPORT dgjit INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/dgjit TYPE INCLUDE)
install(DIRECTORY cache/manifests DESTINATION "${CMAKE_INSTALL_DATADIR}/dgjit")
install(DIRECTORY docs TYPE DOC)
install(FILES README.md TYPE DOC OPTIONAL)

# A program needs none of our dependencies to build, so the exported targets are the whole package.
install(EXPORT dgjit NAMESPACE dgjit:: FILE dgjitConfig.cmake DESTINATION "${package_dir}")
write_basic_package_version_file(dgjitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/dgjitConfigVersion.cmake" DESTINATION "${package_dir}")

file(RELATIVE_PATH pkgconfig_to_include "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/dgjit.pc.in dgjit.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/dgjit.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "dgjit-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "/\\\\.git/" "^${PROJECT_SOURCE_DIR}/build[^/]*/")
  include(CPack)
endif()
