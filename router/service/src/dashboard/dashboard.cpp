#include "dashboard.hpp"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>

namespace kvatlas {
namespace embedded {
extern const std::string_view dashboard_html, dashboard_css, dashboard_dom_js, dashboard_charts_js, dashboard_views_js,
    dashboard_requests_js, dashboard_main_js;
}  // namespace embedded

namespace {

/// How a content security policy allows just this inline text.
std::string hash_source(const std::string& text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  std::array<unsigned char, 2 * SHA256_DIGEST_LENGTH> base64{};
  const int size = EVP_EncodeBlock(base64.data(), digest.data(), digest.size());
  return "'sha256-" + std::string(base64.begin(), base64.begin() + size) + "'";
}

std::string assemble() {
  using namespace embedded;
  const std::string style(dashboard_css);
  std::string script;
  for (const auto part :
       {dashboard_dom_js, dashboard_charts_js, dashboard_views_js, dashboard_requests_js, dashboard_main_js})
    script += part;

  std::string page(dashboard_html);
  const auto fill = [&](std::string_view mark, const std::string& text) {
    page.replace(page.find(mark), mark.size(), text);
  };
  fill("{{script-hash}}", hash_source(script));
  fill("{{style-hash}}", hash_source(style));
  fill("{{script}}", script);
  fill("{{style}}", style);
  return page;
}

}  // namespace

const std::string& dashboard_page() {
  static const std::string page = assemble();
  return page;
}

}  // namespace kvatlas
