#include "net/blocking_client.hpp"
#include "net/server.hpp"
#include "net/socket.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/wait.hpp"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>

namespace kvatlas::http {
namespace {

using namespace std::chrono_literals;

Task<> echo(Exchange& exchange) { co_return exchange.reply(200, "text/plain", exchange.request().body); }

struct Site {
  explicit Site(Handler handler = echo, ServerLimits limits = {}, std::function<void(Exchange&)> screen = {})
      : server(loops, {{"127.0.0.1", 0}, limits, std::move(screen)}, std::move(handler)) {}

  LoopGroup loops{2};
  Server server;
  Url url = Url::parse("http://127.0.0.1:" + std::to_string(server.port()));
};

/// A client that sends whatever it is told to.
class Wire {
 public:
  explicit Wire(const Site& site) {
    sockaddr_in address{AF_INET, htons(site.server.port()), {htonl(INADDR_LOOPBACK)}};
    REQUIRE(connect(fd_, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0);
  }
  ~Wire() { close(fd_); }

  Wire& send(std::string_view bytes) {
    ::send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    return *this;
  }

  /// Reads until the text ends with `end`, or until the server closes.
  std::string read(std::string_view end = "never") {
    std::string text;
    char buffer[65536];
    for (ssize_t size = 0; !text.ends_with(end) && (size = recv(fd_, buffer, sizeof buffer, 0)) > 0;) {
      text.append(buffer, size);
    }
    return text;
  }

 private:
  int fd_ = socket(AF_INET, SOCK_STREAM, 0);
};

TEST_CASE("http: bodies of any size make the round trip on one connection") {
  Site site;
  BlockingClient client;
  for (const std::size_t size : {0, 1, 3900, 4096, 70'000, 20'000'000}) {
    std::string body(size, 0);
    for (std::size_t i = 0; i < size; ++i) body[i] = static_cast<char>(i * 2654435761U >> 13);
    CHECK((client.fetch(site.url, {"POST", "/", {}, body}).body == body));
  }
  CHECK(site.server.stats().connections == 1);
  CHECK(test::eventually([&] { return site.server.stats().buffered_bytes == 0; }));
}

TEST_CASE("http: a chunked request may arrive a byte at a time") {
  Site site;
  Wire wire(site);
  for (const char byte : std::string("POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
                                     "3\r\nabc\r\n2;x=y\r\nde\r\n0\r\nTrailer: 1\r\n\r\n")) {
    wire.send({&byte, 1});
    std::this_thread::sleep_for(200us);
  }
  CHECK_THAT(wire.read("abcde"), contains("content-length: 5\r\n"));
}

TEST_CASE("http: pipelined requests are answered in order, also when replies come later") {
  Site site([](Exchange& exchange) -> Task<> {
    Event never(exchange.loop());
    co_await never.wait(exchange.hang_up(), 1ms);
    co_await echo(exchange);
  });
  const std::string post = "POST / HTTP/1.1\r\nContent-Length: 3\r\n\r\n";
  const std::string text = Wire(site).send(post + "one" + post + "two\r\n" + post + "end").read("end");
  CHECK(text.find("one") < text.find("two"));
  CHECK(text.find("two") < text.find("end"));
}

TEST_CASE("http: a client that expects 100-continue is told to go on") {
  Site site;
  Wire wire(site);
  wire.send("POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n");
  CHECK(wire.read("\r\n\r\n") == "HTTP/1.1 100 Continue\r\n\r\n");
  CHECK_THAT(wire.send("hi").read("hi"), contains("200 OK"));
}

TEST_CASE("http: bad and oversized requests are refused with the reason") {
  Site site(echo, {.max_head_bytes = 1000, .max_body_bytes = 100, .max_buffered_bytes = 50});
  const std::string post = "POST / HTTP/1.1\r\n";
  const std::pair<std::string, std::string> cases[] = {
      {post + "Content-Length: 101\r\n\r\n", "413"},
      {"POST /v1/x HTTP/1.1\r\nContent-Length: 101\r\n\r\n", R"("type":"invalid_request_error")"},
      {post + "Transfer-Encoding: chunked\r\n\r\n65\r\n" + std::string(101, 'x'), "413"},
      {post + "Content-Length: 60\r\n\r\n" + std::string(60, 'x'), "limit of 50 buffered bytes"},
      {post + "X: " + std::string(1000, 'x'), "431"},
      {post + "Content-Length: -1\r\n\r\n", "400"},
      {post + "Content-Length: 1\r\nContent-Length: 2\r\n\r\n", "400"},
      {post + "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", "400"},
      {post + "Transfer-Encoding: gzip\r\n\r\n", "400"},
      {post + "Transfer-Encoding: chunked\r\n\r\nzz\r\n", "400"},
      {post + "X: folded\r\n line\r\n\r\n", "400"},
      {"GET / HTTP/1.1\n\n", "400"},
      {"\x16\x03\x01", "plain HTTP"},
  };
  for (const auto& [request, expected] : cases) {
    INFO(request);
    CHECK_THAT(Wire(site).send(request).read(), contains(expected));
  }
  CHECK(site.server.stats().refused_requests == std::size(cases));
}

TEST_CASE("http: a refusal reaches a client that is still sending") {
  Site site(echo, {}, [](Exchange& exchange) { exchange.reply_error(401, "no token"); });
  const Reply reply = BlockingClient().fetch(site.url, {"POST", "/", {}, std::string(20'000'000, 'x')});
  CHECK(reply.status == 401);
  CHECK(reply.body == R"({"error":"no token"})");
}

TEST_CASE("http: connections over the limit get 503 until a busy one closes") {
  Site site(echo, {.max_connections = 1});
  auto first = std::make_unique<Wire>(site);
  first->send("POST / HTTP/1.1\r\nContent-Length: 5\r\nExpect: 100-continue\r\n\r\n").read("\r\n\r\n");
  CHECK(BlockingClient().fetch(site.url, {}).status == 503);
  first.reset();
  CHECK(test::eventually([&] { return BlockingClient().fetch(site.url, {}).status == 200; }));
}

TEST_CASE("http: slow and idle clients are cut off") {
  Site site(echo, {.client_timeout = 100ms, .idle_timeout = 100ms});
  CHECK(Wire(site).read().empty());
  Site patient(echo, {.client_timeout = 500ms});
  Wire head(patient), body(patient);
  for (Wire* wire : {&head, &body}) wire->send("POST / HTTP/1.1\r\nContent-Length: 5\r\n");
  body.send("\r\nab");
  CHECK_THAT(head.read(), contains("408"));
  CHECK_THAT(body.read(), contains("408"));
  CHECK(patient.server.stats().slow_clients == 2);
}

TEST_CASE("http: a writer is held back by its reader, and hears when it stalls") {
  constexpr std::size_t pieces = 1000;
  std::atomic<std::size_t> written = 0;
  std::atomic<bool> hung_up = false;
  const bool reads = GENERATE(true, false);
  Site site(
      [&](Exchange& exchange) -> Task<> {
        exchange.begin(200, "text/plain");
        for (; written < pieces && !hung_up; ++written) {
          if (!exchange.write(std::string(65536, 'x'))) hung_up = !co_await exchange.flush();
        }
        exchange.end("end");
      },
      {.client_timeout = reads ? 30s : 500ms});
  if (reads) {
    CHECK(BlockingClient().fetch(site.url, {}).body.size() == pieces * 65536 + 3);
    CHECK(!hung_up);
  } else {
    Wire wire(site);
    wire.send("GET / HTTP/1.1\r\n\r\n");
    CHECK(test::eventually([&] { return hung_up.load(); }));
    CHECK(written < pieces);
  }
}

TEST_CASE("http: a call that times out hangs up on the server") {
  std::atomic<bool> hung_up = false;
  Site site([&](Exchange& exchange) -> Task<> {
    Event never(exchange.loop());
    co_await never.wait(exchange.hang_up());
    hung_up = true;
  });
  CHECK_THROWS_WITH(BlockingClient().fetch(site.url, {}, 300ms), contains("no reply within 0.3 s"));
  CHECK(test::eventually([&] { return hung_up.load(); }));
}

TEST_CASE("http: a handler's exception is a 500, or a cut reply once that has begun") {
  Site site([](Exchange& exchange) -> Task<> {
    if (exchange.request().parameter("when") == "much later") {
      exchange.begin(200, "text/plain");
      exchange.write("part");
    }
    throw std::runtime_error("broken");
    co_return;
  });
  BlockingClient client;
  CHECK(client.fetch(site.url, {}).status == 500);
  CHECK_THROWS_WITH(client.fetch(site.url, {"GET", "/?a&when=much%20later"}), contains("closed during the reply"));
}

TEST_CASE("http: draining finishes requests in flight and takes no new ones") {
  std::atomic<bool> arrived = false;
  std::atomic<bool> may_answer = false;
  Site site([&](Exchange& exchange) -> Task<> {
    arrived = true;
    for (Event never(exchange.loop()); !may_answer;) co_await never.wait(exchange.hang_up(), 1ms);
    co_await echo(exchange);
  });
  Wire idle(site), busy(site);
  busy.send("GET / HTTP/1.1\r\n\r\n");
  REQUIRE(test::eventually([&] { return arrived.load(); }));
  CHECK(!site.server.drain(10ms));
  CHECK(idle.read().empty());
  CHECK_THROWS_WITH(BlockingClient().fetch(site.url, {}), contains("Connection refused"));
  may_answer = true;
  CHECK_THAT(busy.read(), contains("connection: close"));
  CHECK(site.server.drain(30s));
}

TEST_CASE("http: a kept connection that the server has closed is replaced") {
  Site site(echo, {.idle_timeout = 20ms});
  const Url by_name = Url::parse("http://localhost:" + std::to_string(site.server.port()));
  BlockingClient client;
  for (int i = 0; i < 2; ++i) {
    CHECK(client.fetch(by_name, {"POST", "/", {}, "again"}).body == "again");
    REQUIRE(test::eventually([&] { return site.server.stats().connections == 0; }));
  }
}

TEST_CASE("http: HEAD and HTTP/1.0 get replies that they can read") {
  Site site([](Exchange& exchange) -> Task<> {
    exchange.begin(200, "text/plain", {{"x-name", "a\r\nb"}});
    co_return exchange.end("text");
  });
  CHECK(
      Wire(site).send("GET / HTTP/1.0\r\n\r\n").read().ends_with("x-name: a%0D%0Ab\r\nconnection: close\r\n\r\ntext"));
  CHECK(Wire(site).send("HEAD / HTTP/1.1\r\nConnection: close\r\n\r\n").read().ends_with("close\r\n\r\n"));
}

TEST_CASE("http: addresses, URLs and tokens are checked") {
  CHECK(Url::parse("HTTPS://[::1]/base/").origin == "https://[::1]:443");
  CHECK(Url::parse("http://host:1/base/").path == "/base");
  CHECK(Url::parse("http://fd00::7:8000/base").origin == "http://[fd00::7]:8000");
  CHECK(bracket_ipv6("nats://me:a:b@::1:4222") == "nats://me:a:b@[::1]:4222");
  for (const char* same : {"", "http://10.0.0.1:80/a::b:1", "http://[::1]:80", "http://::1", "ipc://@::", "a@b://"}) {
    CHECK(bracket_ipv6(same) == same);
  }
  for (const char* bad : {"host:80", "ftp://host", "http://", "http://host:65536", "http://a b", "http://u:p@host"}) {
    CHECK_THROWS_AS(Url::parse(bad), std::invalid_argument);
  }
  for (const char* bad : {"host", ":80", "host:", "::1:80"}) {
    CHECK_THROWS_AS(HostPort::parse(bad), std::invalid_argument);
  }
  CHECK(is_loopback("localhost"));
  CHECK(!is_loopback("0.0.0.0"));
  CHECK(bearer_matches("bearer secret", "secret"));
  for (const char* bad : {"", "secret", "Bearer ", "Bearer secre", "Bearer secret2", "Bearer secreT"}) {
    CHECK(!bearer_matches(bad, "secret"));
  }
}

}  // namespace
}  // namespace kvatlas::http
