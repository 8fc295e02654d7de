# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(ebbflow_examples C CXX)
find_package(ebbflow 0.1 REQUIRED)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)

foreach(source pool.c buffers.cpp)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ebbflow::ebbflow)
  add_executable(${name}-static ${source})
  target_link_libraries(${name}-static PRIVATE ebbflow::static)
endforeach()
