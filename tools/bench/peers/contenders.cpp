#include "contenders.hpp"

#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <numeric>
#include <utility>

#include "base/environment.hpp"
#include "base/executor.hpp"
#include "base/random.hpp"
#include "blockmgr/src/peer/nixl.hpp"
#include "measure.hpp"

namespace kvatlas::bench {
namespace {

using blockmgr::peer::bytes_of;
using blockmgr::peer::Nixl;

std::shared_ptr<gpu::Storage> memory_for(std::size_t blocks, std::size_t block_bytes) {
  const gpu::BlockShape shape{.outer = 1, .tokens = 1, .inner = static_cast<std::uint32_t>(block_bytes / 2)};
  return gpu::Storage::allocate(gpu::Memory::ordinary,
                                gpu::Layout::contiguous(static_cast<std::uint32_t>(blocks), shape));
}

std::span<std::uint64_t> words_of(std::span<std::byte> bytes) {
  return {reinterpret_cast<std::uint64_t*>(bytes.data()), bytes.size() / sizeof(std::uint64_t)};
}

std::shared_ptr<gpu::Storage> numbered_blocks(std::size_t block_bytes) {
  auto memory = memory_for(blocks_of_size(block_bytes), block_bytes);
  for (std::uint64_t block = 0; block < memory->layout().blocks(); ++block) {
    const auto words = words_of(bytes_of(*memory, block));
    std::iota(words.begin(), words.end(), block << 32);
  }
  return memory;
}

/// It wipes the block too, so that the next round cannot pass on these bytes.
void check_block(std::span<std::byte> bytes, std::uint64_t block) {
  for (std::uint64_t expected = block << 32; std::uint64_t& word : words_of(bytes)) {
    if (std::exchange(word, 1) != expected++) throw std::runtime_error("a block has wrong bytes");
  }
}

std::vector<LocalHash> chain_of(std::size_t block_bytes) {
  std::vector<Token> tokens(blocks_of_size(block_bytes));
  return local_hashes(tokens, 1);
}

std::shared_ptr<TierWorker> tiers_for(const std::string& kind, std::shared_ptr<gpu::Storage> device,
                                      std::size_t host_blocks) {
  const PeerOptions peers{"127.0.0.1:0", std::string(32, 'k'), kind == "tls",
                          kind == "nixl" ? environment_or("KVATLAS_NIXL_LIBRARY") : ""};
  const TierOptions tiers{.host = {static_cast<std::uint32_t>(host_blocks)}, .model = "m", .peers = peers};
  return std::make_shared<TierWorker>(TierWorkerOptions{std::move(device), tiers});
}

void announce(std::string_view card) {
  std::fwrite(card.data(), 1, card.size(), stdout);
  std::fclose(stdout);
}

sockaddr_in loopback(std::uint16_t port) { return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}}; }

void serve_by_socket(const gpu::Storage& memory) {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = loopback(0);
  socklen_t size = sizeof address;
  auto* const any = reinterpret_cast<sockaddr*>(&address);
  if (bind(listener, any, size) != 0 || listen(listener, 1) != 0 || getsockname(listener, any, &size) != 0) {
    throw std::runtime_error("cannot listen");
  }
  announce(std::to_string(ntohs(address.sin_port)));
  const int client = accept(listener, nullptr, nullptr);
  for (char go = 0; recv(client, &go, 1, 0) == 1;) {
    for (std::size_t block = 0; block < memory.layout().blocks(); ++block) {
      const auto bytes = bytes_of(memory, block);
      send(client, bytes.data(), bytes.size(), 0);
    }
  }
}

class BareSocket final : public Contender {
 public:
  explicit BareSocket(std::size_t block_bytes)
      : Contender("socket", block_bytes), memory_(memory_for(blocks_of_size(block_bytes), block_bytes)) {
    const sockaddr_in address = loopback(static_cast<std::uint16_t>(std::stoi(source.card())));
    if (connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
      throw std::runtime_error("cannot connect");
    }
  }
  ~BareSocket() override { close(socket_); }

  void forget() override {}
  void transfer() override {
    send(socket_, "g", 1, 0);
    for (std::size_t block = 0; block < memory_->layout().blocks(); ++block) {
      const auto bytes = bytes_of(*memory_, block);
      recv(socket_, bytes.data(), bytes.size(), MSG_WAITALL);
    }
  }
  void check() override {
    for (std::size_t block = 0; block < memory_->layout().blocks(); ++block)
      check_block(bytes_of(*memory_, block), block);
  }

 private:
  std::shared_ptr<gpu::Storage> memory_;
  const int socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
};

class NixlAlone final : public Contender {
 public:
  NixlAlone(std::size_t block_bytes, std::size_t readers)
      : Contender("nixl-alone", block_bytes),
        readers_(readers),
        blocks_{.layout = memory_for(1, block_bytes)->layout(), .host = memory_for(1, block_bytes)},
        nixl_(environment_or("KVATLAS_NIXL_LIBRARY"), random_word(), blocks_),
        peer_(nixl_.meet(source.card().substr(source.card().find(' ') + 1))) {
    for (std::size_t block = 0; block < blocks_of_size(block_bytes); ++block) {
      entries_.push_back({.address = std::stoull(source.card()) + block * block_bytes});
    }
  }

  void forget() override {}
  void transfer() override { read_all(false); }
  void check() override { read_all(true); }

 private:
  void read_all(bool checks) {
    const std::size_t each = blocks_.count_in(Nixl::landing_bytes);
    const std::size_t size = blocks_.layout.block_bytes();
    run_in_parallel("kvatlas-bench", (entries_.size() + each - 1) / each, readers_, [&](std::size_t piece) {
      const auto entries = std::span(entries_).subspan(piece * each, std::min(each, entries_.size() - piece * each));
      const auto landing = nixl_.take_landing();
      auto* const landed = const_cast<std::byte*>(nixl_.read(*landing, peer_, entries, Time::max()).data());
      for (std::size_t i = 0; checks && i < entries.size(); ++i)
        check_block({landed + i * size, size}, piece * each + i);
    });
  }

  std::size_t readers_;
  blockmgr::peer::Blocks blocks_;
  Nixl nixl_;
  std::string peer_;
  std::vector<blockmgr::peer::Entry> entries_;
};

}  // namespace

Source::Source(const std::string& kind, std::size_t block_bytes) {
  const std::string size = std::to_string(block_bytes);
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0 || (process_ = fork()) < 0) throw std::runtime_error("cannot start a source");
  if (process_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDOUT_FILENO);
    close(ends[1]);
    execl("/proc/self/exe", "bench_peers", kind.c_str(), size.c_str(), nullptr);
    _exit(1);
  }
  close(ends[1]);
  for (char byte = 0; read(ends[0], &byte, 1) == 1;) card_ += byte;
  close(ends[0]);
}

Source::~Source() {
  signal(SIGKILL);
  waitpid(process_, nullptr, 0);
}

double Source::cpu_seconds() const {
  clockid_t clock{};
  clock_getcpuclockid(process_, &clock);
  return bench::cpu_seconds(clock);
}

void Source::signal(int number) const { kill(process_, number); }

int serve_blocks(const std::string& kind, std::size_t block_bytes) {
  const auto memory = numbered_blocks(block_bytes);
  if (kind == "socket") {
    serve_by_socket(*memory);
    return 0;
  }
  if (kind == "nixl-alone") {
    const Nixl nixl(environment_or("KVATLAS_NIXL_LIBRARY"), random_word(),
                    {.layout = memory->layout(), .host = memory});
    announce(std::to_string(reinterpret_cast<std::uintptr_t>(bytes_of(*memory, 0).data())) + " " + nixl.metadata());
    return pause();
  }
  const std::vector<LocalHash> chain = chain_of(block_bytes);
  BlockManager manager({.block_size = 1, .storage = tiers_for(kind, memory, 2 * chain.size())});
  std::vector<BlockId> blocks;
  for (std::uint32_t block = 0; block < chain.size(); ++block) blocks.push_back(BlockId{block});
  OffloadSlot slot = manager.open_offload();
  slot.append(chain, std::vector(chain.size(), Seal{{1, 1}}));
  slot.store(0, blocks);
  manager.drain(std::chrono::minutes(1));
  announce(manager.peer_info().address);
  return pause();
}

std::unique_ptr<Contender> bare_socket(std::size_t block_bytes) { return std::make_unique<BareSocket>(block_bytes); }

std::unique_ptr<Contender> nixl_alone(std::size_t block_bytes, std::size_t readers) {
  return std::make_unique<NixlAlone>(block_bytes, readers);
}

Fetching::Fetching(std::size_t block_bytes, const std::string& kind)
    : Contender(kind, block_bytes),
      tiers_(tiers_for(kind, memory_for(1, block_bytes), blocks_of_size(block_bytes))),
      manager_({.block_size = 1, .storage = tiers_}),
      chain_(chain_of(block_bytes)),
      request_(manager_.open_offload()) {
  request_.append(chain_);
}

void Fetching::forget() { manager_.reset(); }

std::future<FetchResult> Fetching::fetch(std::size_t blocks, std::chrono::milliseconds timeout) {
  const auto result = std::make_shared<std::promise<FetchResult>>();
  const auto wanted = std::span(chain_).first(blocks);
  manager_.fetch({{wanted.begin(), wanted.end()}, {source.card()}, timeout},
                 [result](const FetchResult& ended) { result->set_value(ended); });
  return result->get_future();
}

void Fetching::transfer() {
  if (fetch(chain_.size(), std::chrono::minutes(1)).get().blocks != chain_.size())
    throw std::runtime_error("a fetch failed");
}

void Fetching::check() {
  for (std::uint64_t number = 0; const Block& block : manager_.match(chain_, Tier::host)) {
    check_block(bytes_of(*tiers_->host(), static_cast<std::size_t>(block.id())), number++);
  }
}

}  // namespace kvatlas::bench
