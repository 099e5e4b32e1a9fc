#include "routing/openai/engine_tokens.hpp"

#include <algorithm>
#include <map>

#include "base/request_error.hpp"
#include "events/engine/image_hash.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t max_modalities = 16;
constexpr std::size_t max_images_of_modality = 16384;

/// `features` holds two objects, one for the hashes and one for the places, and each has a list for each modality.
class FeatureReader {
 public:
  explicit FeatureReader(JsonReader& json) : json_(json) {}

  std::vector<Image> read() {
    each_member([this](std::string_view key) {
      if (key == "mm_hashes") return each_image([this](Image& image) { read_hash(image); });
      if (key == "mm_placeholders") return each_image([this](Image& image) { read_place(image); });
      json_.skip();
    });
    std::vector<Image> images;
    for (const auto& [modality, list] : lists_) {
      std::ranges::copy_if(list, std::back_inserter(images), [](const Image& image) { return image.length > 0; });
    }
    std::ranges::sort(images, {}, &Image::offset);
    for (std::size_t i = 1; i < images.size(); ++i) {
      images[i - 1].length = std::min(images[i - 1].length, images[i].offset - images[i - 1].offset);
    }
    return images;
  }

 private:
  void each_member(const auto& read) {
    if (json_.peek() != '{') return void(json_.skip());
    json_.each_member([&](std::string_view key, const char*) { read(key); });
  }

  void each_image(const auto& read) {
    each_member([&](std::string_view modality) {
      if (json_.peek() != '[' || lists_.size() == max_modalities) return void(json_.skip());
      std::vector<Image>& list = lists_[std::string(modality)];
      std::size_t count = 0;
      json_.each_element([&] {
        if (count == max_images_of_modality) return void(json_.skip());
        if (count == list.size()) list.emplace_back();
        read(list[count++]);
      });
    });
  }

  void read_hash(Image& image) { image.hash = image_hash(json_.peek() == '"' ? json_.string() : json_.skip()); }

  void read_place(Image& image) {
    each_member([&](std::string_view key) {
      const auto number = static_cast<std::uint32_t>(std::min<std::uint64_t>(json_.integer().value_or(0), INT32_MAX));
      if (key == "offset") image.offset = number;
      if (key == "length") image.length = number;
    });
  }

  JsonReader& json_;
  std::map<std::string, std::vector<Image>> lists_;
};

}  // namespace

std::vector<Image> read_images(JsonReader& json) { return FeatureReader(json).read(); }

std::optional<EngineTokens> read_engine_tokens(std::string_view body) {
  EngineTokens found;
  bool has_tokens = false;
  // The render route of completions answers with a list, which has an entry for each prompt.
  if (body.starts_with('[')) body.remove_prefix(1);
  try {
    JsonReader json = JsonReader::of_body(body, JsonReader::Dialect::python);
    json.each_member([&](std::string_view key, const char*) {
      if (key == "tokens" || key == "token_ids") {
        json.tokens(key, found.tokens);
        has_tokens = true;
      } else if (key == "features") {
        found.images = read_images(json);
      } else {
        json.skip();
      }
    });
  } catch (const RequestError&) {
    return std::nullopt;
  }
  if (!has_tokens) return std::nullopt;
  return found;
}

}  // namespace kvatlas
