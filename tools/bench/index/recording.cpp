#include "recording.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace kvatlas::bench {

Recording::Recording(const Trace& trace, FleetShape shape, bool head_first) : made_{shape.workers, 0, 0, 0} {
  shape.with_tokens = false;
  const auto add = [this](auto... values) { (made_.push_back(static_cast<std::uint64_t>(values)), ...); };
  const std::uint64_t held = play_requests(trace, shape, [&](const PlayedRequest& request) {
    std::uint64_t checksum = 0;
    for (std::uint32_t worker = 0; worker < shape.workers; ++worker) {
      checksum += score(worker, request.expected_blocks[worker]);
    }
    ++made_[1];
    made_[2] += request.prompt_hashes.size();
    add(request.prompt_hashes.size(), checksum, request.worker, request.steps.size());
    for (const LocalHash hash : request.prompt_hashes) add(hash);
    for (const EngineStep& step : request.steps) {
      made_[2] += step.removed.size() + step.stored.size();
      add(step.removed.size(), step.stored.size(), step.parent.has_value(), step.parent.value_or(BlockName{}));
      for (const BlockName name : step.removed) add(name);
      if (head_first) std::reverse(made_.end() - std::ssize(step.removed), made_.end());
      for (const StoredBlock& block : step.stored) add(block.name, block.local);
    }
  });
  made_[3] = held;
  words_ = made_;
  parse();
}

Recording::Recording(const std::string& path) {
  const std::size_t bytes = std::filesystem::file_size(path);
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const void* const mapped = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0);
  close(file);
  if (mapped == MAP_FAILED) throw std::runtime_error("cannot read " + path);
  words_ = {static_cast<const std::uint64_t*>(mapped), bytes / sizeof(std::uint64_t)};
  parse();
}

Recording::~Recording() {
  if (made_.empty()) munmap(const_cast<std::uint64_t*>(words_.data()), words_.size_bytes());
}

void Recording::save(const std::string& path) const {
  std::ofstream file(path, std::ios::binary);
  if (!file.write(reinterpret_cast<const char*>(words_.data()), std::ssize(std::as_bytes(std::span(words_)))).flush()) {
    throw std::runtime_error("cannot write " + path);
  }
}

void Recording::parse() {
  std::size_t at = 0;
  const auto take = [&](std::size_t count) {
    if (count > words_.size() - at) throw std::runtime_error("the recording is cut short");
    at += count;
    return words_.data() + at - count;
  };
  requests_.resize(take(4)[1]);
  for (Request& request : requests_) {
    const std::uint64_t* const head = take(4);
    request.hashes = {reinterpret_cast<const LocalHash*>(take(head[0])), head[0]};
    request.checksum = head[1];
    request.worker = static_cast<std::uint32_t>(head[2]);
    request.steps.resize(head[3]);
    for (Step& step : request.steps) {
      const std::uint64_t* const sizes = take(4);
      if (sizes[2] != 0) step.parent = BlockName{sizes[3]};
      step.removed = {reinterpret_cast<const BlockName*>(take(sizes[0])), sizes[0]};
      step.stored = {reinterpret_cast<const StoredBlock*>(take(2 * sizes[1])), sizes[1]};
    }
  }
}

}  // namespace kvatlas::bench
