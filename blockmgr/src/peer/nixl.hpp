// Reads blocks from a peer's memory with NIXL, which uses RDMA where the network has it. NIXL's C interface is loaded
// at run time, from NVIDIA's own package.
//
// A read that has been given up may still write, even long afterwards. So reads go to a few landing buffers, and never
// to the host tier, and a buffer is not used again until its read has really ended. Every method is thread-safe.
#pragma once

#include "base/time.hpp"
#include "blocks.hpp"
#include "protocol.hpp"

namespace kvatlas::blockmgr::peer {

class Nixl {
 public:
  static constexpr std::size_t landing_buffers = 16;
  /// The size of each, unless one block is larger.
  static constexpr std::size_t landing_bytes = std::size_t{8} << 20;

  /// One buffer, which is the holder's until this is dropped.
  struct Landing;

  /// Lets peers read the host tier. Throws std::runtime_error if the library cannot be used.
  Nixl(const std::string& library, std::uint64_t epoch, const Blocks& blocks);
  ~Nixl();

  /// What a peer needs in order to read from this rank.
  const std::string& metadata() const;
  /// Takes in a peer's metadata, and returns its name. Throws Error.
  std::string meet(std::string_view metadata);

  /// Null if every buffer is in use or may yet be written.
  std::shared_ptr<Landing> take_landing();
  /// Returns the memory that holds the blocks, one after the other. Throws Error.
  std::span<const std::byte> read(Landing& landing, const std::string& peer, std::span<const Entry> entries,
                                  Time deadline);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas::blockmgr::peer
