#include "senders.hpp"

#include <endian.h>

#include <random>
#include <zmq.hpp>

#include "events/wire.hpp"
#include "feeds/nats_feed.hpp"
#include "feeds/zmq_feed.hpp"
#include "measure.hpp"
#include "transport/nats_connection.hpp"
#include "vllm_batch.hpp"

namespace kvatlas::bench {
namespace {

using namespace std::chrono_literals;

class ZmqSender final : public Sender {
 public:
  explicit ZmqSender(std::vector<BusyWorker>& workers) : workers_(workers), sequences_(workers.size()) {
    while (sockets_.size() < workers.size()) {
      zmq::socket_t& socket = sockets_.emplace_back(context_, zmq::socket_type::xpub);
      socket.set(zmq::sockopt::linger, 0);
      socket.set(zmq::sockopt::rcvtimeo, 60'000);
      socket.bind("tcp://127.0.0.1:*");
    }
  }

  void connect(Catalog& catalog, std::size_t feed_threads) override {
    feed_.emplace(catalog, SyncOptions{.threads = feed_threads});
    for (std::size_t worker = 0; worker < workers_.size(); ++worker) {
      const EngineAddress address{sockets_[worker].get(zmq::sockopt::last_endpoint)};
      feed_->add({workers_[worker].key, address, {.block_size = BusyWorker::block_size}});
      if (zmq::message_t subscription; !sockets_[worker].recv(subscription)) {
        throw std::runtime_error("the feed did not subscribe");
      }
    }
  }

  std::size_t send(std::size_t worker) override {
    EngineStep step = workers_[worker].step();
    tokens_.resize(step.stored.size() * BusyWorker::block_size);
    std::ranges::generate(tokens_, [this] { return random_() % 150'000; });
    step.tokens = tokens_;
    const std::uint64_t sequence = htobe64(sequences_[worker]++);
    sockets_[worker].send(zmq::const_buffer(), zmq::send_flags::sndmore);
    sockets_[worker].send(zmq::buffer(&sequence, sizeof sequence), zmq::send_flags::sndmore);
    sockets_[worker].send(zmq::buffer(BatchWriter().write(step, BusyWorker::block_size)));
    return step.removed.size() + step.stored.size();
  }

 private:
  std::vector<BusyWorker>& workers_;
  std::vector<std::uint64_t> sequences_;
  std::vector<Token> tokens_;
  std::minstd_rand random_{1};
  zmq::context_t context_{1, 1 << 16};
  std::vector<zmq::socket_t> sockets_;
  std::optional<ZmqFeed> feed_;
};

class NatsSender final : public Sender {
 public:
  NatsSender(std::vector<BusyWorker>& workers, const std::string& url)
      : workers_(workers), sequences_(workers.size()), options_{.url = url}, nats_(options_, "workers") {
    if (!nats_.flush(10s)) throw std::runtime_error("no nats-server answers at " + url);
  }

  void connect(Catalog& catalog, std::size_t feed_threads) override {
    feed_ = open_nats_feed(catalog, options_, {.silent_after = 1h, .forget_after = 1h, .threads = feed_threads});
    wait_until([&] { return feed_->status().first_sync_done; });
    for (std::size_t worker = 0; worker < workers_.size(); ++worker) {
      publish(worker,
              {.kind = wire::Kind::heartbeat, .proof = wire::Proof{}, .info = {.block_size = BusyWorker::block_size}});
    }
    wait_until([&] { return catalog.sources().size() == workers_.size(); });
  }

  std::size_t send(std::size_t worker) override {
    EventBatch events;
    BusyWorker::add(workers_[worker].step(), events);
    publish(worker, {.sequence = ++sequences_[worker],
                     .proof = wire::Proof{workers_[worker].digest, BusyWorker::cache_blocks},
                     .events = wire::pack_events(events, nats_.max_payload()).front()});
    return events.block_count();
  }

 private:
  void publish(std::size_t worker, wire::Message message) {
    message.source = workers_[worker].key;
    message.epoch = wire::Epoch{worker + 1};
    nats_.publish(wire::events_subject(options_.name_space, message.source), wire::encode(message));
  }

  std::vector<BusyWorker>& workers_;
  std::vector<std::uint64_t> sequences_;
  NatsOptions options_;
  NatsConnection nats_;
  std::unique_ptr<Feed> feed_;
};

}  // namespace

std::unique_ptr<Sender> zmq_sender(std::vector<BusyWorker>& workers) { return std::make_unique<ZmqSender>(workers); }

std::unique_ptr<Sender> nats_sender(std::vector<BusyWorker>& workers, const std::string& url) {
  return std::make_unique<NatsSender>(workers, url);
}

}  // namespace kvatlas::bench
