#include "short_chat.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/json_text.hpp"
#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

constexpr std::string_view stub = "Qq";
constexpr std::string_view other_stub = "Zz";
constexpr std::string_view stub_message = R"({"role":"user","content":"Qq"})";

constexpr std::size_t max_short_chat_bytes = std::size_t{64} << 10;

/// The values that give a message its structure.
constexpr std::string_view kept_keys[] = {"role", "type", "status", "phase"};
constexpr std::string_view id_keys[] = {"id", "tool_call_id", "tool_use_id", "call_id"};
/// Any other part, such as an image, would not be valid with stubs in it.
constexpr std::string_view plain_parts[] = {"text",           "input_text", "output_text",
                                            "reasoning_text", "thinking",   "redacted_thinking",
                                            "reasoning",      "tool_use",   "tool_result"};

bool among(std::span<const std::string_view> keys, std::string_view key) { return std::ranges::count(keys, key) > 0; }

/// Copies messages with a stub in place of each text.
class Stubber {
 public:
  Stubber(Route route, BodyForm form) : route_(route), form_(form) {}

  std::string stub_of(const Message& message) {
    if (!message.json.starts_with('{')) return std::string(stub_message);
    JsonReader json(message.json, JsonReader::Dialect::python);
    out_.clear();
    is_assistant_ = message.speaker == Speaker::assistant;
    copy_object(json);
    if (form_.repeats_reasoning && !message.reasoning_content.empty()) {
      out_.insert(out_.size() - 1, fmt::format(R"(,"reasoning":"{}")", message.has_reasoning ? stub : ""));
    }
    return out_;
  }

 private:
  bool is_full() const { return out_.size() > max_short_chat_bytes; }

  /// Returns the object's `type`.
  std::string_view copy_object(JsonReader& json) {
    std::string_view type;
    out_ += '{';
    json.each_member([&](std::string_view key, const char* start) {
      if (is_full()) return void(json.skip());
      if (key == "cache_control" || key == "annotations" || key == "citations") {
        // The responses API insists on a list of annotations.
        if (key == "annotations") out_ += R"("annotations":[],)";
        return void(json.skip());
      }
      if (json.peek() == '"' && key == "type") type = JsonReader(json).raw_string();
      out_.append(start, json.position());
      copy_value(json, key);
      out_ += ',';
    });
    close('}');
    return type;
  }

  void copy_value(JsonReader& json, std::string_view key) {
    const char first = json.peek();
    if (key == "arguments" || key == "input") {
      json.skip();
      out_ += first == '"' ? R"("{}")" : "{}";
    } else if (first == '"') {
      out_ += fmt::format("\"{}\"", stub_for(key, json.raw_string()));
    } else if (first == '{') {
      copy_object(json);
    } else if (first == '[') {
      out_ += '[';
      json.each_element([&] {
        if (is_full()) return void(json.skip());
        json.peek() == '{' && (key == "content" || key == "output") ? copy_part(json) : copy_value(json, key);
        out_ += ',';
      });
      close(']');
    } else {
      out_ += json.skip();
    }
  }

  void copy_part(JsonReader& json) {
    const std::size_t start = out_.size();
    if (among(plain_parts, copy_object(json)) || is_full()) return;
    out_.resize(start);
    out_ += fmt::format(R"({{"type":"{}","text":"{}"}})", route_ == Route::responses ? "input_text" : "text", stub);
  }

  std::string stub_for(std::string_view key, std::string_view text) {
    if (text.empty() || among(kept_keys, key)) return std::string(text);
    // Results must still find their calls, and Mistral's templates want ids of nine letters or digits.
    if (among(id_keys, key)) return fmt::format("{:07}{}", ids_.emplace(text, ids_.size()).first->second, stub);
    if (!is_assistant_ || (key != "content" && key != "text")) return std::string(stub);
    // Templates cut the reasoning from the assistant's earlier words, or trim them. The stub must show it if they do.
    return has_reasoning_tag(text) ? fmt::format(R"(<think>{0}</think> {0}\n)", stub) : fmt::format(R"( {}\n)", stub);
  }

  void close(char bracket) {
    if (out_.back() == ',') out_.pop_back();
    out_ += bracket;
  }

  const Route route_;
  const BodyForm form_;
  std::map<std::string_view, std::size_t> ids_;
  bool is_assistant_ = false;
  std::string out_;
};

bool is_assistant(const Message& message) { return message.speaker == Speaker::assistant; }

/// An exchange is a turn of the assistant with all that answers it. Any of them can be left out of a valid chat.
bool starts_exchange(std::span<const Message> messages, std::size_t at) {
  return is_assistant(messages[at]) && (at == 0 || !is_assistant(messages[at - 1]));
}

/// Where the exchanges start that a template may look back to.
std::set<std::size_t> telling_exchanges(std::span<const Message> messages) {
  std::size_t last = 0;
  std::size_t with_last_user = 0;
  std::size_t with_last_words = 0;
  std::size_t with_first_result = 0;
  for (std::size_t at = 0; at < messages.size(); ++at) {
    const Message& message = messages[at];
    if (starts_exchange(messages, at)) last = at;
    if (is_assistant(message) && message.has_text) with_last_words = last;
    if (message.speaker == Speaker::user) with_last_user = with_last_words = last;
    if (message.has_tool_result && with_first_result == 0) with_first_result = last;
  }
  // What comes before the assistant's first turn counts as an exchange at 0.
  return {0, with_first_result, with_last_user, with_last_words, last};
}

/// Whether it lies inside a run of messages from the user or the system.
bool is_inside_run(std::span<const Message> messages, std::size_t at) {
  const Speaker speaker = messages[at].speaker;
  return at > 0 && at + 1 < messages.size() && speaker != Speaker::assistant && !messages[at].has_tool_result &&
         messages[at - 1].speaker == speaker && messages[at + 1].speaker == speaker;
}

bool has_elements(std::string_view json) { return JsonReader(json, JsonReader::Dialect::python).peek_inside() == '{'; }

std::string_view stub_tools(Route route) {
  if (route == Route::messages) {
    return R"([{"name":"Qq","description":"Qq","input_schema":{"type":"object","properties":{}}}])";
  }
  if (route == Route::responses) {
    return R"([{"type":"function","name":"Qq","description":"Qq","parameters":{"type":"object","properties":{}}}])";
  }
  return R"([{"type":"function","function":{"name":"Qq","description":"Qq",)"
         R"("parameters":{"type":"object","properties":{}}}}])";
}

}  // namespace

std::size_t count_system_messages(std::span<const Message> messages) {
  const auto is_system = [](const Message& message) { return message.speaker == Speaker::system; };
  return static_cast<std::size_t>(std::ranges::find_if_not(messages, is_system) - messages.begin());
}

std::string opening_body(const InferenceRequest& request, BodyForm form) {
  const std::span<const Message> messages = request.conversation.messages;
  MessageList opening(form);
  opening.add(messages.first(count_system_messages(messages)));
  opening.add(stub_message);
  return tokenize_body(request, form, {{{conversation_key(request), opening.json()}}});
}

ShortChat::ShortChat(const InferenceRequest& request, BodyForm form, std::size_t known)
    : request_(request),
      form_(form),
      new_messages_(std::span(request.conversation.messages).subspan(known)),
      stubs_(form) {
  const auto old = std::span(request.conversation.messages).first(known);
  is_opening_ = count_system_messages(old) == known;
  const std::set<std::size_t> exchanges = telling_exchanges(old);
  Stubber stubber(request.route, form);
  std::size_t exchange = 0;
  for (std::size_t at = 0; at < known && is_short(); ++at) {
    if (starts_exchange(old, at)) exchange = at;
    if (exchanges.contains(exchange) && !is_inside_run(old, at)) {
      stubs_.add(stubber.stub_of(old[at]));
    } else {
      leaves_messages_out_ = true;
    }
  }
}

bool ShortChat::is_short() const { return stubs_.json().size() <= max_short_chat_bytes; }

std::uint64_t ShortChat::hash() const {
  return hash_bytes(stubs_.json(), std::uint64_t{form_.is_for_render} << 1 | std::uint64_t{is_opening_});
}

std::string ShortChat::alone() const {
  MessageList messages = stubs_;
  if (is_opening_) messages.add(stub_message);
  return body(messages.json(), stub);
}

std::string ShortChat::reworded() const {
  MessageList messages = stubs_;
  if (is_opening_) messages.add(stub_message);
  std::string json = messages.json();
  for (std::size_t at = 0; (at = json.find(stub, at)) != std::string::npos;) json.replace(at, stub.size(), other_stub);
  return body(json, other_stub);
}

std::string ShortChat::with_new_messages() const {
  MessageList messages = stubs_;
  messages.add(new_messages_);
  return body(messages.json(), stub);
}

std::string ShortChat::body(std::string_view messages, std::string_view system_stub) const {
  const std::string system = json_string(system_stub);
  std::vector<Replacement> replacements{{conversation_key(request_), messages}};
  for (const std::string_view name : {"system", "instructions"}) {
    if (request_.value_of(name).size() > system.size()) replacements.push_back({name, system});
  }
  if (has_elements(request_.value_of("documents"))) {
    replacements.push_back({"documents", R"([{"title":"Qq","text":"Qq"}])"});
  }
  // An engine refuses a choice of a tool that is not there.
  const bool names_a_tool = request_.value_of("tool_choice").find(R"("name")") != std::string_view::npos;
  if (has_elements(request_.value_of("tools")) && !names_a_tool) {
    replacements.push_back({"tools", stub_tools(request_.route)});
  }
  return tokenize_body(request_, form_, replacements);
}

}  // namespace kvatlas
