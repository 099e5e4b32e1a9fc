// The ways to move 256 MiB of blocks from another process's host memory into this one's.
#pragma once

#include <kvatlas/blockmgr/block_manager.hpp>
#include <kvatlas/blockmgr/worker.hpp>

#include <future>

namespace kvatlas::bench {

inline std::size_t blocks_of_size(std::size_t block_bytes) { return (std::size_t{256} << 20) / block_bytes; }

/// This program again, as the source of the blocks. It is killed with this object.
class Source {
 public:
  Source(const std::string& kind, std::size_t block_bytes);
  ~Source();
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;

  /// What it has said about how to reach it.
  const std::string& card() const { return card_; }
  double cpu_seconds() const;
  void signal(int number) const;

 private:
  int process_ = 0;
  std::string card_;
};

/// The source's main function.
int serve_blocks(const std::string& kind, std::size_t block_bytes);

class Contender {
 public:
  Contender(const std::string& kind, std::size_t block_bytes) : source(kind, block_bytes) {}
  virtual ~Contender() = default;

  /// Only transfer() is timed. check() throws if a byte is wrong.
  virtual void forget() = 0;
  virtual void transfer() = 0;
  virtual void check() = 0;

  Source source;
};

std::unique_ptr<Contender> bare_socket(std::size_t block_bytes);
/// Reads of 8 MiB, with no checksum and no copy out of the buffer that they land in.
std::unique_ptr<Contender> nixl_alone(std::size_t block_bytes, std::size_t readers);

/// A block manager. `kind` is tcp, tls or nixl.
class Fetching final : public Contender {
 public:
  Fetching(std::size_t block_bytes, const std::string& kind);

  void forget() override;
  void transfer() override;
  void check() override;

  std::future<FetchResult> fetch(std::size_t blocks, std::chrono::milliseconds timeout);
  bool is_awaited() const { return request_.fetching(); }

 private:
  std::shared_ptr<TierWorker> tiers_;
  BlockManager manager_;
  std::vector<LocalHash> chain_;
  OffloadSlot request_;
};

}  // namespace kvatlas::bench
