#include "probe/probe.hpp"

#include <cstring>

#include "gpu/back_ends.hpp"
#include "scramble.hpp"

namespace kvatlas::gpu {
namespace {

class HostProbe final : public Probe {
 public:
  std::string name() const override { return "ordinary memory in place of a GPU (" + why_no_gpu() + ")"; }

  void copy(void* to, const void* from, std::size_t bytes) override { std::memcpy(to, from, bytes); }

  bool supports(Baseline baseline) const override { return baseline == Baseline::copy_each; }

  void move(Baseline, std::span<const Piece> pieces, std::span<const BlockMove> moves) override {
    copy_pieces(pieces, moves);
  }

  void scramble(std::span<const Piece> pieces, std::span<const BlockMove> moves, std::uint64_t seed) override {
    for_each_word(pieces, moves, [seed](std::uint64_t& from, std::uint64_t) {
      from = scrambled(reinterpret_cast<std::uintptr_t>(&from), seed);
    });
  }

  std::uint64_t differences(std::span<const Piece> pieces, std::span<const BlockMove> moves) override {
    std::uint64_t count = 0;
    for_each_word(pieces, moves, [&count](std::uint64_t from, std::uint64_t to) { count += from != to; });
    return count;
  }

  Stream compute_stream() const override { return {}; }
  void start_slow_copy(void* to, const void* from, std::size_t bytes) override { copy(to, from, bytes); }
  std::optional<double> time_decode_product() override { return std::nullopt; }

 private:
  template <typename Visit>
  static void for_each_word(std::span<const Piece> pieces, std::span<const BlockMove> moves, Visit visit) {
    for (const BlockMove move : moves) {
      for (const Piece& piece : pieces) {
        auto* from = reinterpret_cast<std::uint64_t*>(piece.from.at(move.from));
        const auto* to = reinterpret_cast<const std::uint64_t*>(piece.to.at(move.to));
        for (std::size_t i = 0, words = piece.size() / sizeof(*to); i < words; ++i) visit(from[i], to[i]);
      }
    }
  }
};

}  // namespace

std::vector<Piece> pieces_between(const Storage& from, const Storage& to) {
  return pieces_of(dynamic_cast<const MemoryStorage&>(from).runs(), dynamic_cast<const MemoryStorage&>(to).runs(),
                   {0, from.layout().block_bytes()});
}

std::unique_ptr<Probe> Probe::open([[maybe_unused]] int device) {
#ifdef KVATLAS_WITH_CUDA
  if (driver()) return open_cuda_probe(device);
#endif
  return std::make_unique<HostProbe>();
}

}  // namespace kvatlas::gpu
