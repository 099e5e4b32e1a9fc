// Typed access to the top-level fields of a request's JSON body.
//
// It parses into buffers that belong to the thread, so a thread holds one JsonBody at a time, and the views that it
// returns end with it. A null counts as absent. Every method throws RequestError, naming the field, for a wrong type, a
// value out of range or a field that is given twice.
#pragma once

#include <kvatlas/events/types.hpp>

#include <limits>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/request_error.hpp"

namespace kvatlas::api {

struct WorkerId {
  std::string text;
  bool integer = false;
};

class JsonBody {
 public:
  /// `body` must be followed by 64 readable bytes.
  explicit JsonBody(std::string_view body);
  ~JsonBody();
  JsonBody(const JsonBody&) = delete;
  JsonBody& operator=(const JsonBody&) = delete;

  bool has(std::string_view name) const;
  void require(std::string_view name) const;

  std::string_view text(std::string_view name, std::string_view fallback = {}) const;
  std::string_view required_text(std::string_view name) const;
  bool truth(std::string_view name, bool fallback = false) const;
  std::optional<std::uint32_t> number(std::string_view name, std::uint32_t least = 0,
                                      std::uint32_t most = std::numeric_limits<std::uint32_t>::max()) const;
  /// Required.
  WorkerId worker_id(std::string_view name) const;

  /// The field token_ids.
  std::span<const Token> tokens() const;
  /// Signed or unsigned integers.
  std::vector<LocalHash> hashes(std::string_view name) const;
  std::optional<std::vector<std::string>> texts(std::string_view name) const;
  std::map<std::string, std::string> texts_by_key(std::string_view name) const;
  /// An object as JSON again, with its keys in their order.
  std::string object(std::string_view name) const;

 private:
  struct Workspace;
  Workspace& workspace_;
};

}  // namespace kvatlas::api
