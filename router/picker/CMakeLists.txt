kvatlas_module(picker kvatlas::front)

# Only the program links this module. A Python process may have loaded another gRPC or protobuf of its own.
target_link_libraries(kvatlas_picker PRIVATE PkgConfig::grpc)

foreach(name ext_proc health)
  set(generated ${name}.pb.cc ${name}.pb.h ${name}.grpc.pb.cc ${name}.grpc.pb.h)
  add_custom_command(OUTPUT ${generated} DEPENDS src/${name}.proto
    COMMAND ${KVATLAS_PROTOC} --proto_path=${CMAKE_CURRENT_SOURCE_DIR}/src --cpp_out=. --grpc_out=.
      --plugin=protoc-gen-grpc=${KVATLAS_GRPC_PLUGIN} ${name}.proto)
  target_sources(kvatlas_picker PRIVATE ${generated})
endforeach()
target_include_directories(kvatlas_picker SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
