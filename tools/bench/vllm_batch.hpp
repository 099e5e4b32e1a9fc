// An engine step as the bytes that vLLM sends over ZMQ.
#pragma once

#include <msgpack/pack.hpp>
#include <msgpack/sbuffer.hpp>

#include "tools/opstream/op_stream.hpp"

namespace kvatlas::bench {

/// Writes batches as vLLM 0.35 does: events are maps, and each removal has one hash.
class BatchWriter {
 public:
  std::string write(const EngineStep& step, std::uint32_t block_size) {
    packer_.pack_array(3).pack_double(1772366400.25).pack_array(step.removed.size() + 1);
    for (const BlockName name : step.removed) {
      packer_.pack_map(4);
      field("type", "BlockRemoved");
      text("block_hashes").pack_array(1).pack_uint64(static_cast<std::uint64_t>(name));
      field("medium", "GPU");
      text("group_idx").pack_uint8(0);
    }
    write_store(step, block_size);
    packer_.pack_uint8(0);
    return {buffer_.data(), buffer_.size()};
  }

 private:
  using Packer = msgpack::packer<msgpack::sbuffer>;

  Packer& text(std::string_view value) {
    return packer_.pack_str(value.size()).pack_str_body(value.data(), value.size());
  }
  void field(std::string_view name, std::string_view value) {
    text(name);
    text(value);
  }

  void write_store(const EngineStep& step, std::uint32_t block_size) {
    // msgspec picks the header by the 15 fields that the class declares.
    buffer_.write("\xde\x00\x0b", 3);
    field("type", "BlockStored");
    text("block_hashes").pack_array(step.stored.size());
    for (const StoredBlock& block : step.stored) packer_.pack_uint64(static_cast<std::uint64_t>(block.name));
    text("parent_block_hash");
    step.parent ? packer_.pack_uint64(static_cast<std::uint64_t>(*step.parent)) : packer_.pack_nil();
    text("token_ids").pack_array(step.tokens.size());
    for (const Token token : step.tokens) packer_.pack_uint32(token);
    text("block_size").pack_uint32(block_size);
    text("lora_id").pack_nil();
    field("medium", "GPU");
    text("lora_name").pack_nil();
    text("extra_keys").pack_array(step.stored.size());
    for (std::size_t i = 0; i < step.stored.size(); ++i) packer_.pack_nil();
    text("group_idx").pack_uint8(0);
    field("kv_cache_spec_kind", "full_attention");
  }

  msgpack::sbuffer buffer_;
  Packer packer_{buffer_};
};

}  // namespace kvatlas::bench
