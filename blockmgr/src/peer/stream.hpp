// TCP connections between peers, with a deadline on every call.
//
// Bytes move only within a call, straight between the socket and the caller's memory. So once a call has failed, that
// memory is never written again.
#pragma once

#include <sys/uio.h>

#include <memory>

#include "base/address.hpp"
#include "base/time.hpp"
#include "protocol.hpp"

struct ssl_st;

namespace kvatlas::blockmgr::peer {

enum class Side : bool { client, server };

/// One thread uses it at a time, except for shut_down(). Every other method throws Error.
class Stream {
 public:
  /// Takes over a socket that does not block.
  explicit Stream(int socket) : socket_(socket) {}
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  /// `address` is numeric.
  static std::unique_ptr<Stream> dial(const HostPort& address, Time deadline);

  void set_deadline(Time deadline) { deadline_ = deadline; }
  /// Encrypts all that follows with TLS 1.3. Both ends know `key`, so neither needs a certificate.
  void start_tls(Side side, const Digest& key);
  bool is_encrypted() const { return tls_ != nullptr; }

  /// Both move all the bytes, and change the parts as they go.
  void send(std::span<iovec> parts);
  void receive(std::span<iovec> parts);

  template <typename... Parts>
  void send_all(const Parts&... parts) {
    std::array list{part_of(parts)...};
    send(list);
  }
  template <typename... Parts>
  void receive_all(Parts&... parts) {
    std::array list{part_of(parts)...};
    receive(list);
  }

  /// Makes the present call and all later ones fail.
  void shut_down() const;

  /// The bytes of a range or of a record.
  template <typename Part>
  static iovec part_of(const Part& part) {
    if constexpr (std::ranges::contiguous_range<Part>) {
      const auto bytes = std::as_bytes(std::span(part));
      return {const_cast<std::byte*>(bytes.data()), bytes.size()};
    } else {
      return {const_cast<Part*>(&part), sizeof part};
    }
  }

 private:
  void move(std::span<iovec> parts, bool sending);
  std::size_t move_plainly(std::span<iovec> parts, bool sending);
  /// Takes what a call of OpenSSL returned. False if the call must be made again.
  bool has_succeeded(int result);
  void wait_for(short events) const;

  int socket_;
  Time deadline_ = Time::max();
  ssl_st* tls_ = nullptr;
  Digest tls_key_{};
};

class Listener {
 public:
  /// Throws std::invalid_argument for an address that peers could not dial, and std::runtime_error if it is taken.
  explicit Listener(const HostPort& address);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  /// Numeric, and with the actual port.
  const HostPort& address() const { return address_; }
  /// Waits for a connection. Null once shut_down() has been called, which any thread may do.
  std::unique_ptr<Stream> accept() const;
  void shut_down() const;

 private:
  int socket_ = -1;
  HostPort address_;
};

}  // namespace kvatlas::blockmgr::peer
