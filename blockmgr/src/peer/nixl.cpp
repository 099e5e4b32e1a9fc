#include "nixl.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace kvatlas::blockmgr::peer {
namespace {

/// NIXL's objects are all opaque pointers.
using Handle = void*;

// The values and the one structure of NIXL's C interface that are used here.
constexpr int success = 0;
constexpr int in_progress = 1;
constexpr int host_memory = 0;
constexpr int read_operation = 0;
constexpr Handle no_options = nullptr;

struct AgentConfig {
  /// Without RDMA, the source's own thread has to answer each read.
  bool has_progress_thread = true;
  bool has_listen_thread = false;
  int listen_port = 0;
  int strict_locking = 1;
  unsigned workers = 1;
  /// Above 0, the thread sleeps until there is work.
  std::uint64_t progress_delay_us = 1000;
  std::uint64_t listen_delay_us = 0;
  bool captures_telemetry = false;
};

constexpr std::size_t max_known_peers = 4096;

/// The library stays loaded, since its threads and plug-ins do not survive being unloaded.
class Library {
 public:
  explicit Library(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) throw std::runtime_error(fmt::format("cannot load NIXL: {}", dlerror()));
  }

  /// Calls nixl_capi_NAME, and returns its status. The arguments must have exactly the types that it takes.
  template <typename... Arguments>
  int call(const char* name, Arguments... arguments) const {
    void* const function = dlsym(handle_, fmt::format("nixl_capi_{}", name).c_str());
    if (function == nullptr) throw Error(FetchOutcome::cancelled, fmt::format("NIXL has no nixl_capi_{}", name));
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  template <typename... Arguments>
  int require(const char* name, Arguments... arguments) const {
    const int status = call(name, arguments...);
    if (status < 0) throw Error(FetchOutcome::unreachable, fmt::format("NIXL's {} failed with code {}", name, status));
    return status;
  }

  /// Makes an object with `create`, whose last argument receives it, and has `destroy` end it.
  template <typename... Arguments>
  std::shared_ptr<void> make(const char* create, const char* destroy, Arguments... arguments) const {
    Handle made = nullptr;
    require(create, arguments..., &made);
    return {made, [library = *this, destroy](Handle object) { library.call(destroy, object); }};
  }

 private:
  void* handle_;
};

}  // namespace

struct Nixl::Landing {
  std::span<std::byte> memory;
  bool is_taken = false;
  /// The read that was last started, until it is known to have ended.
  Handle request = nullptr;
};

class Nixl::Impl {
 public:
  Impl(const std::string& path, std::uint64_t epoch, const Blocks& blocks)
      : library(path), block_bytes(blocks.layout.block_bytes()) {
    const AgentConfig config;
    agent = library.make("create_configured_agent", "destroy_agent", fmt::format("kvatlas-{:016x}", epoch).c_str(),
                         &config);
    const auto parameters = library.make("create_params", "destroy_params");
    backend_ = library.make("create_backend", "destroy_backend", agent.get(), "UCX", parameters.get());
    if (blocks.host) {
      const std::size_t each = blocks.count_in(landing_bytes);
      memory_ = gpu::Storage::allocate(gpu::Memory::ordinary,
                                       blocks.layout.packed(static_cast<std::uint32_t>(each * landing_buffers)));
      for (std::size_t i = 0; i < landing_buffers; ++i) {
        landings.push_back({{bytes_of(*memory_, i * each).data(), each * block_bytes}});
      }
      enrol(*memory_);
      enrol(*blocks.host);
    }
    void* bytes = nullptr;
    std::size_t size = 0;
    library.require("get_local_md", agent.get(), &bytes, &size);
    metadata.assign(static_cast<const char*>(bytes), size);
    std::free(bytes);
  }

  /// Whether the landing's last read can write no more.
  bool is_quiet(Landing& landing) const {
    if (landing.request == nullptr) return true;
    if (library.call("get_xfer_status", agent.get(), landing.request) == in_progress) return false;
    library.call("release_xfer_req", agent.get(), landing.request);
    library.call("destroy_xfer_req", std::exchange(landing.request, nullptr));
    return true;
  }

 private:
  void enrol(const gpu::Storage& memory) const {
    const auto list = library.make("create_reg_dlist", "destroy_reg_dlist", host_memory);
    library.require("reg_dlist_add_desc", list.get(), bytes_of(memory, 0).data(),
                    memory.layout().blocks() * block_bytes, std::uint64_t{0}, "", std::size_t{0});
    library.require("register_mem", agent.get(), list.get(), no_options);
  }

  /// Declared before the agent, which may write it for as long as it lives.
  std::shared_ptr<gpu::Storage> memory_;

 public:
  const Library library;
  const std::size_t block_bytes;
  std::shared_ptr<void> agent;
  std::string metadata;

  std::mutex mutex;
  std::deque<Landing> landings;
  /// The oldest is first.
  std::deque<std::string> known_peers;

 private:
  std::shared_ptr<void> backend_;
};

Nixl::Nixl(const std::string& library, std::uint64_t epoch, const Blocks& blocks)
    : impl_(std::make_unique<Impl>(library, epoch, blocks)) {}

Nixl::~Nixl() = default;

const std::string& Nixl::metadata() const { return impl_->metadata; }

std::string Nixl::meet(std::string_view metadata) {
  const std::lock_guard guard(impl_->mutex);
  char* given = nullptr;
  impl_->library.require("load_remote_md", impl_->agent.get(), metadata.data(), metadata.size(), &given);
  std::string name = given;
  std::free(given);

  auto& known = impl_->known_peers;
  std::erase(known, name);
  known.push_back(name);
  if (known.size() > max_known_peers) {
    impl_->library.call("invalidate_remote_md", impl_->agent.get(), known.front().c_str());
    known.pop_front();
  }
  return name;
}

std::shared_ptr<Nixl::Landing> Nixl::take_landing() {
  const std::lock_guard guard(impl_->mutex);
  const auto free = std::ranges::find_if(
      impl_->landings, [&](Landing& landing) { return !landing.is_taken && impl_->is_quiet(landing); });
  if (free == impl_->landings.end()) return nullptr;
  free->is_taken = true;
  return {&*free, [this](Landing* landing) {
            const std::lock_guard returning(impl_->mutex);
            landing->is_taken = false;
          }};
}

std::span<const std::byte> Nixl::read(Landing& landing, const std::string& peer, std::span<const Entry> entries,
                                      Time deadline) {
  const Library& library = impl_->library;
  const Handle agent = impl_->agent.get();
  const std::size_t size = impl_->block_bytes;
  if (entries.size() * size > landing.memory.size()) throw Error(FetchOutcome::damaged, "a piece is too large");

  const auto local = library.make("create_xfer_dlist", "destroy_xfer_dlist", host_memory);
  const auto remote = library.make("create_xfer_dlist", "destroy_xfer_dlist", host_memory);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    library.require("xfer_dlist_add_desc", local.get(), &landing.memory[i * size], size, std::uint64_t{0});
    library.require("xfer_dlist_add_desc", remote.get(), entries[i].address, size, std::uint64_t{0});
  }
  library.require("create_xfer_req", agent, read_operation, local.get(), remote.get(), peer.c_str(), &landing.request,
                  no_options);
  for (int status = library.require("post_xfer_req", agent, landing.request, no_options); status != success;
       status = library.require("get_xfer_status", agent, landing.request)) {
    if (Clock::now() >= deadline) throw Error(FetchOutcome::late, "the time ran out");
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  impl_->is_quiet(landing);
  return landing.memory;
}

}  // namespace kvatlas::blockmgr::peer
