// Asio, as this module's sources spell it.
#pragma once

#include "base/time.hpp"
#include "net/task.hpp"

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>

namespace kvatlas::http {

namespace asio = boost::asio;
using asio::ip::tcp;
using ErrorCode = boost::system::error_code;

// With the executor's type spelt out, no operation pays for type erasure.
using LoopExecutor = asio::io_context::executor_type;
using Socket = asio::basic_stream_socket<tcp, LoopExecutor>;
using Acceptor = asio::basic_socket_acceptor<tcp, LoopExecutor>;
using Alarm = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, LoopExecutor>;

/// As an operation's last argument, it makes the operation a Task that reports to `error` and does not throw.
inline auto into(ErrorCode& error) { return asio::redirect_error(asio::use_awaitable_t<LoopExecutor>(), error); }

/// Turns off Nagle's delay, and has a peer whose machine has vanished noticed within a minute. Accepted sockets inherit
/// both from their listener.
void tune_socket(int descriptor);

}  // namespace kvatlas::http
