// Gives each ZMQ socket that has work one turn a round. zmq_poll() would visit the idle ones too.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <set>
#include <unordered_map>

namespace kvatlas {

class SocketTurns {
 public:
  /// Reads a share of the socket's messages, and says whether there may be more.
  using Turn = std::function<bool()>;

  /// Throws std::system_error.
  SocketTurns();
  ~SocketTurns();
  SocketTurns(const SocketTurns&) = delete;
  SocketTurns& operator=(const SocketTurns&) = delete;

  /// Turns may call these. Remove a descriptor before its socket closes.
  void add(int descriptor, Turn turn);
  void remove(int descriptor);
  /// Any other use of a ZMQ socket may swallow its signal, so it needs a turn afterwards.
  void give_turn(int descriptor) { ready_.insert(descriptor); }
  bool has_turn(int descriptor) const { return ready_.contains(descriptor); }

  /// Waits for work or wake(), and runs one round.
  void run(std::chrono::milliseconds timeout);
  /// The only method that another thread may call.
  void wake() const;

 private:
  int epoll_;
  int wake_;
  std::unordered_map<int, std::shared_ptr<Turn>> turns_;
  std::set<int> ready_;
};

}  // namespace kvatlas
