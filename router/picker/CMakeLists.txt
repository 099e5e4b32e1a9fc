kvatlas_module(picker kvatlas::front)

# Only the program links this module. A Python process may have loaded another gRPC or protobuf of its own.
target_link_libraries(kvatlas_picker PRIVATE PkgConfig::grpc)

set(generated ext_proc.pb.cc ext_proc.pb.h ext_proc.grpc.pb.cc ext_proc.grpc.pb.h)
add_custom_command(OUTPUT ${generated} DEPENDS src/ext_proc.proto
  COMMAND ${KVATLAS_PROTOC} --proto_path=${CMAKE_CURRENT_SOURCE_DIR}/src --cpp_out=. --grpc_out=.
    --plugin=protoc-gen-grpc=${KVATLAS_GRPC_PLUGIN} ext_proc.proto)
target_sources(kvatlas_picker PRIVATE ${generated})
target_include_directories(kvatlas_picker SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
