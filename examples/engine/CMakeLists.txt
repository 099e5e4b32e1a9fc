cmake_minimum_required(VERSION 3.22)
project(example_engine LANGUAGES CXX)

find_package(kvatlas 0.1 REQUIRED)

add_executable(example_engine main.cpp)
target_link_libraries(example_engine PRIVATE kvatlas::blockmgr)
