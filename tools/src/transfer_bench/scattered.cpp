#include <fmt/core.h>

#include <future>

#include "base/executor.hpp"
#include "rig.hpp"

namespace kvatlas::transfer_bench {
namespace {

using gpu::Baseline;
using gpu::Memory;

constexpr std::uint32_t large_batch = 256, small_batch = 16, pool_blocks = 2 * large_batch;
constexpr std::uint32_t loaded_rounds = 5;

/// Moves in one direction between a cache with a tensor for each layer and a host tier of whole blocks.
class Direction {
 public:
  Direction(Rig& rig, StoragePtr from, StoragePtr to, std::function<double()> ceiling)
      : rig_(rig),
        from_(std::move(from)),
        to_(std::move(to)),
        pieces_(gpu::pieces_between(*from_, *to_)),
        ceiling_(std::move(ceiling)) {
    ways_.push_back({"kvatlas", [this](const Moves& moves) { rig_.transfer({from_, to_, moves}); }});
    for (const auto& [name, baseline] : {std::pair{"copy_each", Baseline::copy_each},
                                         {"copy_batch", Baseline::copy_batch},
                                         {"direct_kernel", Baseline::direct_kernel}}) {
      if (!rig.probe->supports(baseline)) continue;
      ways_.push_back({name, [this, way = baseline](const Moves& moves) { rig_.probe->move(way, pieces_, moves); }});
    }
  }

  Scattered measure(bool to_device, std::uint32_t blocks) {
    std::vector<double> ceilings;
    std::vector<std::vector<double>> rates(ways_.size());
    ceiling_();  // the first run only warms up
    for (std::uint32_t round = 0; round < rig_.options.rounds; ++round) {
      ceilings.push_back(ceiling_());
      for (std::size_t i = 0; i < ways_.size(); ++i) {
        // What ran just before may have left the CPU's caches cold, or the GPU's clocks low.
        rate_of(ways_[i], small_batch);
        rates[i].push_back(rate_of(ways_[i], blocks));
      }
    }
    Scattered result{to_device, pieces_.front().size(), from_->layout().block_bytes(), blocks, median(ceilings)};
    for (std::size_t i = 0; i < ways_.size(); ++i) result.methods.push_back({ways_[i].name, median(rates[i])});
    if (rig_.probe->time_decode_product()) measure_under_load(result.methods, blocks);
    return result;
  }

 private:
  struct Way {
    std::string name;
    std::function<void(const Moves&)> move;
  };

  double bytes_of(const Moves& moves) const {
    return static_cast<double>(moves.size() * from_->layout().block_bytes());
  }

  Moves fresh_moves(std::uint32_t blocks) {
    Moves moves = rig_.random_moves(*from_, *to_, blocks);
    rig_.scramble(pieces_, moves);
    return moves;
  }

  double rate_of(const Way& way, std::uint32_t blocks) {
    const Moves moves = fresh_moves(blocks);
    const double seconds = seconds_of([&] { way.move(moves); });
    rig_.verify(pieces_, moves, way.name);
    return bytes_of(moves) / seconds;
  }

  void measure_under_load(std::vector<Method>& methods, std::uint32_t blocks) {
    std::vector<std::vector<double>> slowdowns(ways_.size()), rates(ways_.size());
    for (std::uint32_t round = 0; round < std::min(loaded_rounds, rig_.options.rounds); ++round) {
      for (std::size_t i = 0; i < ways_.size(); ++i) {
        const Moves moves = fresh_moves(blocks);
        const double alone = rig_.probe->time_decode_product().value();
        std::packaged_task<double()> product([this] { return rig_.probe->time_decode_product().value(); });
        auto loaded = product.get_future();
        Executor beside("decode", 1, 1);
        if (!beside.post(std::ref(product))) throw std::runtime_error("cannot start a thread");
        double bytes = 0;
        const double seconds = seconds_of([&] {
          do {
            ways_[i].move(moves);
            bytes += bytes_of(moves);
          } while (loaded.wait_for(std::chrono::seconds(0)) != std::future_status::ready);
        });
        rig_.verify(pieces_, moves, ways_[i].name);
        slowdowns[i].push_back(loaded.get() / alone - 1);
        rates[i].push_back(bytes / seconds);
      }
    }
    for (std::size_t i = 0; i < ways_.size(); ++i) {
      methods[i].slowdown = median(slowdowns[i]);
      methods[i].loaded_bytes_per_s = median(rates[i]);
    }
  }

  Rig& rig_;
  StoragePtr from_;
  StoragePtr to_;
  std::vector<gpu::Piece> pieces_;
  std::function<double()> ceiling_;
  std::vector<Way> ways_;
};

}  // namespace

std::vector<Scattered> measure_scattered(Rig& rig, const gpu::BlockShape& shape) {
  const auto layout = gpu::Layout::per_layer(pool_blocks, shape, gpu::LayerOrder::outer_first);
  const StoragePtr cache = rig.allocate(Memory::device, layout);
  const StoragePtr tier = rig.allocate(Memory::pinned, layout.packed(pool_blocks));

  const gpu::Layout one_piece(1, {{.length = std::size_t{rig.options.quick ? 16U : 1024U} << 20}});
  const StoragePtr large_device = rig.allocate(Memory::device, one_piece);
  const StoragePtr large_host = rig.allocate(Memory::pinned, one_piece);
  rig.scramble(gpu::pieces_between(*large_host, *large_device), {{0, 0}});

  std::vector<Scattered> results;
  for (const bool to_device : {true, false}) {
    fmt::print(stderr, "{} KiB pieces to the {}\n", layout.regions().front().length >> 10,
               to_device ? "device" : "host");
    const auto from = (to_device ? large_host : large_device)->region(0, 0);
    const auto to = (to_device ? large_device : large_host)->region(0, 0);
    Direction direction(rig, to_device ? tier : cache, to_device ? cache : tier, [&] {
      return static_cast<double>(to.size()) / seconds_of([&] { rig.probe->copy(to.data(), from.data(), to.size()); });
    });
    for (const std::uint32_t blocks : {large_batch, small_batch})
      results.push_back(direction.measure(to_device, blocks));
  }
  return results;
}

}  // namespace kvatlas::transfer_bench
