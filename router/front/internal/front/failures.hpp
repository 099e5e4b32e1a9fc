// The HTTP client's mishaps, as routing names them.
#pragma once

#include "net/message.hpp"
#include "routing/failure.hpp"

namespace kvatlas {

inline Failure failure_of(http::Mishap mishap, std::string text) {
  if (mishap == http::Mishap::starved) return {FailureKind::router, std::move(text)};
  if (mishap == http::Mishap::unreachable) return {FailureKind::connect, std::move(text)};
  return {mishap == http::Mishap::timed_out ? FailureKind::timeout : FailureKind::closed, std::move(text)};
}

}  // namespace kvatlas
