#include "routing/select/traffic_trace.hpp"

#include <fmt/format.h>
#include <openssl/evp.h>
#include <openssl/rand.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <system_error>
#include <thread>
#include <utility>

#include "base/log.hpp"
#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t tokens_per_id = 512;
/// About 32 MB, or two billion tokens of prompts.
constexpr std::size_t max_queued_ids = std::size_t{1} << 22;
/// What a queued request takes besides its ids.
constexpr std::size_t request_overhead_ids = 10;
/// Readers that keep JSON numbers as doubles lose no digit of such an id.
constexpr int id_bits = 53;

template <typename T>
std::uint64_t hash_part(std::span<const T> items, std::size_t begin, std::size_t end, std::uint64_t seed) {
  begin = std::min(begin, items.size());
  const std::span<const T> part = items.subspan(begin, std::min(end, items.size()) - begin);
  return hash_bytes({reinterpret_cast<const char*>(part.data()), part.size_bytes()}, seed);
}

/// Encrypts each hash with AES, so that whoever guesses a prompt cannot confirm the guess without the key.
class KeyedIds {
 public:
  explicit KeyedIds(std::string_view secret) {
    std::array<unsigned char, 32> key{};
    const int made = secret.empty()
                         ? RAND_bytes(key.data(), static_cast<int>(key.size()))
                         : EVP_Digest(secret.data(), secret.size(), key.data(), nullptr, EVP_sha256(), nullptr);
    if (made != 1 || !cipher_ ||
        EVP_EncryptInit_ex(cipher_.get(), EVP_aes_256_ecb(), nullptr, key.data(), nullptr) != 1) {
      throw std::runtime_error("cannot make a key for the traffic trace: OpenSSL offers no AES-256");
    }
  }

  std::uint64_t operator()(std::uint64_t hash) {
    std::array<unsigned char, 16> block{};
    std::memcpy(block.data(), &hash, sizeof hash);
    int size = 0;
    const int done =
        EVP_EncryptUpdate(cipher_.get(), block.data(), &size, block.data(), static_cast<int>(block.size()));
    std::memcpy(&hash, block.data(), sizeof hash);
    return done == 1 ? hash >> (64 - id_bits) : 0;
  }

 private:
  std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> cipher_{EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free};
};

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

}  // namespace

class TrafficTrace::Writer {
 public:
  struct Request {
    Time arrival;
    std::uint32_t input_tokens;
    std::uint32_t output_tokens;
    std::vector<std::uint64_t> hashes;
  };

  Writer(const std::string& path, std::string_view key)
      : path_(path), keyed_(key), file_(std::fopen(path.c_str(), "a+e")) {
    if (!file_) throw std::system_error(errno, std::generic_category(), "cannot write the traffic trace " + path);
    // Each batch is one write, so replicas that share the file do not mix their lines.
    std::setvbuf(file_.get(), nullptr, _IONBF, 0);
    const bool line_is_open = std::fseek(file_.get(), -1, SEEK_END) == 0 && std::fgetc(file_.get()) > '\n';
    std::fseek(file_.get(), 0, SEEK_END);
    if (line_is_open) std::fputc('\n', file_.get());
    thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
  }

  void add(Request request) {
    const std::lock_guard lock(mutex_);
    if (queued_ids_ > max_queued_ids) {
      ++dropped;
      return;
    }
    queued_ids_ += request.hashes.size() + request_overhead_ids;
    queue_.push_back(std::move(request));
  }

  std::atomic<std::uint64_t> dropped{0};

 private:
  void run(const std::stop_token& stop) {
    constexpr auto interval = std::chrono::milliseconds(100);
    std::condition_variable_any stopping;
    for (bool last = false; !last;) {
      std::unique_lock lock(mutex_);
      last = stopping.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); });
      std::vector<Request> requests = std::exchange(queue_, {});
      queued_ids_ = 0;
      lock.unlock();
      if (!requests.empty()) write(requests);
    }
  }

  void write(std::vector<Request>& requests) {
    std::string text;
    for (Request& request : requests) {
      for (std::uint64_t& hash : request.hashes) hash = keyed_(hash);
      const std::chrono::duration<double, std::milli> arrival = request.arrival.time_since_epoch() + to_unix_time_;
      text +=
          fmt::format(R"({{"timestamp": {:.0f}, "input_length": {}, "output_length": {}, "hash_ids": [{}]}})",
                      arrival.count(), request.input_tokens, request.output_tokens, fmt::join(request.hashes, ", "));
      text += '\n';
    }
    if (std::fwrite(text.data(), 1, text.size(), file_.get()) == text.size() && std::fflush(file_.get()) == 0) return;
    const std::string cause = std::generic_category().message(errno);
    if (dropped.fetch_add(requests.size()) == 0) log::error("cannot write the traffic trace {}: {}", path_, cause);
  }

  const std::string path_;
  const Duration to_unix_time_ = std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
  KeyedIds keyed_;
  std::unique_ptr<std::FILE, CloseFile> file_;

  std::mutex mutex_;
  std::vector<Request> queue_;
  std::size_t queued_ids_ = 0;
  std::jthread thread_;
};

TrafficTrace::TrafficTrace(const std::string& path, std::string_view key)
    : writer_(std::make_unique<Writer>(path, key)) {}

TrafficTrace::~TrafficTrace() = default;

std::vector<std::uint64_t> TrafficTrace::prefix_hashes(const Prompt& prompt, std::string_view model) {
  std::vector<std::uint64_t> hashes;
  std::uint64_t chain = hash_bytes(model, static_cast<std::uint64_t>(prompt.seed));
  for (std::size_t begin = 0; begin < prompt.length; begin += tokens_per_id) {
    const std::size_t end = begin + tokens_per_id;
    // Without tokens, every block that reaches into the range stands for it.
    chain = prompt.tokens.empty() ? hash_part<LocalHash>(prompt.hashes, begin / prompt.block_size,
                                                         (end - 1) / prompt.block_size + 1, chain)
                                  : hash_part(prompt.tokens, begin, end, chain);
    hashes.push_back(chain);
  }
  return hashes;
}

void TrafficTrace::add(Time arrival, std::uint32_t input_tokens, std::uint32_t output_tokens,
                       std::vector<std::uint64_t> hashes) {
  writer_->add({arrival, input_tokens, output_tokens, std::move(hashes)});
}

std::uint64_t TrafficTrace::dropped() const { return writer_->dropped; }

}  // namespace kvatlas
