// Serves many sockets in turn, plain ones and libzmq's.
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

  /// A Turn may call add() and remove(). Remove a descriptor before its socket closes.
  void add(int descriptor, Turn turn);
  void remove(int descriptor);
  /// Call this after using a socket of libzmq's outside its turn, which may have consumed its edge-triggered signal.
  void give_turn(int descriptor) { ready_.insert(descriptor); }
  /// Between these two, the descriptor gets no turn for being readable.
  void pause(int descriptor) const;
  void resume(int descriptor) const;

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
