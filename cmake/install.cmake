# What `cmake --install` and `cpack` deliver.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set_target_properties(attnd_kernels PROPERTIES EXPORT_NAME kernels)
install(TARGETS attnd)
install(TARGETS attnd_kernels EXPORT attnd INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY core/include/ kernels/include/ TYPE INCLUDE)
install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs deploy TYPE DOC PATTERN api-key EXCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/attnd)
install(EXPORT attnd NAMESPACE attnd:: FILE attnd-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(attnd-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/attnd-config-version.cmake DESTINATION ${package_dir})

# Paths are relative to the file, so a tarball works wherever it is unpacked.
file(RELATIVE_PATH include_dir
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT attnd.pc @ONLY CONTENT [[
Name: attnd
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${pcfiledir}/@include_dir@
Libs: -L${pcfiledir}/.. -lattnd_kernels
]])
install(FILES ${PROJECT_BINARY_DIR}/attnd.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_FILE_NAME attnd-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The attnd maintainers")
set(CPACK_PACKAGE_DESCRIPTION
  "A daemon that owns a GPU's paged KV cache and serves attention and grouped GEMM\nover HTTP, and the same kernels as a C library.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
include(CPack)
