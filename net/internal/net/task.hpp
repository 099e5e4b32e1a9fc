// Coroutines. Code that waits for the network is written from top to bottom, with a co_await at each wait.
#pragma once

// Boost 1.74 uses std::exchange without including it.
#include <utility>

#include <boost/asio/awaitable.hpp>
#include <boost/asio/io_context.hpp>

namespace kvatlas::http {

/// It starts when it is awaited, and runs on one event loop. Whatever it refers to must outlive it.
///
/// GCC 12.2 miscompiles two things, so give each a variable: the result of a co_await in the condition of an `if` or a
/// loop, and an aggregate that is built as an argument inside a co_await.
template <typename T = void>
using Task = boost::asio::awaitable<T, boost::asio::io_context::executor_type>;

}  // namespace kvatlas::http
