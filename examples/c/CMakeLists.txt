cmake_minimum_required(VERSION 3.22)
project(attnd_example LANGUAGES C)

find_package(attnd 0.1 REQUIRED)
add_executable(mla mla.c)
target_link_libraries(mla PRIVATE attnd::kernels)
