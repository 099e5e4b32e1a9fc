// Typed access to the top-level fields of a request's JSON body.
//
// The body must outlive it, and the views that it returns end with it. One thread uses it at a time. A null counts as
// absent. Every method throws RequestError, naming the field, for a wrong type, a value out of range or a field that is
// given twice.
#pragma once

#include <kvatlas/events/types.hpp>

#include <forward_list>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/request_error.hpp"
#include "indexer/query/json_reader.hpp"

namespace kvatlas::api {

struct WorkerId {
  std::string text;
  bool integer = false;
};

class JsonBody {
 public:
  /// `body` must be followed by 64 readable bytes.
  explicit JsonBody(std::string_view body);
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
  /// Signed or unsigned integers. More than `most` are refused with status 413.
  std::vector<LocalHash> hashes(std::string_view name, std::size_t most = SIZE_MAX) const;
  std::optional<std::vector<std::string>> texts(std::string_view name) const;
  std::map<std::string, std::string> texts_by_key(std::string_view name) const;
  /// An object's JSON, as it stands in the body.
  std::string_view object(std::string_view name) const;

 private:
  struct Field {
    std::string_view name;
    std::string_view json;
  };

  /// Returns the field's JSON, which is empty if the field is absent.
  std::string_view find(std::string_view name) const;

  std::vector<Field> fields_;
  mutable TokenList tokens_;
  /// The names and texts that had escapes, and so cannot be views of the body.
  mutable std::forward_list<std::string> unescaped_;
};

}  // namespace kvatlas::api
