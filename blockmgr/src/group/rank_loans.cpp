#include "rank_loans.hpp"

#include <algorithm>

#include "peer/protocol.hpp"

namespace kvatlas::blockmgr {

std::optional<Command> RankLoans::update(const Report& report) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(pins_, [&](const auto& entry) {
    return entry.first.first == report.rank && !std::ranges::binary_search(report.loans, entry.first.second);
  });
  changed_.notify_all();
  if (report.wanted.empty() || report.loans.empty()) return std::nullopt;

  Command answer{.kind = Command::Kind::loan, .id = report.loans.back()};
  if (lend_) {
    answer.loan = lend_(report.wanted);
    pins_[{report.rank, answer.id}] = std::move(answer.loan.pins);
  }
  return answer;
}

void RankLoans::lend_through(Lend lend) {
  std::unique_lock lock(mutex_);
  lend_ = nullptr;
  changed_.wait_for(lock, 2 * peer::stall_limit, [&] { return pins_.empty(); });
  pins_.clear();
  lend_ = std::move(lend);
}

}  // namespace kvatlas::blockmgr
