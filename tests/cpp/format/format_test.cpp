#include "base/checksum.h"
#include "format/manifest.h"
#include "format/safetensors.h"
#include "support/sample_checkpoint.h"
#include "support/simulated_disk.h"
#include "support/support.h"

namespace shardkeep {
namespace {

Manifest small_manifest() {
  Manifest manifest{{.id = "0123456789abcdef", .sequence = 2, .step = 400, .ranks = 2}};
  manifest.objects.push_back({"model", SK_KIND_MODEL, "ddp", "ddp"});
  manifest.index.tensors.push_back(make_tensor_info("model/w", "BF16", {2, 3}, SK_ERROR_CALL));
  manifest.index.values.push_back({"model/extra", R"({"b":1.0,"a":[null]})"});
  manifest.files.push_back({data_file_name(manifest.id, 1, "own0"), 5, "xxh3:0", 1});
  manifest.attached = {{"unet/config.json", 2, "xxh3:1"}, {"link"}};
  manifest.superseded = {"old.bin"};
  manifest.metrics = {{"loss", 0.1}};
  return manifest;
}

TEST(Checksum, IsXxh3) { EXPECT_EQ(Checksum().text(), "xxh3:2d06800538d394c2"); }

TEST(Manifest, ComesBackAsItWasWritten) {
  const std::string text = encode_manifest(small_manifest());
  EXPECT_EQ(encode_manifest(decode_manifest(text)), text);
  EXPECT_EQ(decode_manifest(text).index.values.at(0).json, R"({"b":1.0,"a":[null]})");
}

TEST(Manifest, AHeadIsRightOrRefusedWhicheverByteIsAltered) {
  const std::string text = encode_manifest(small_manifest());
  SimulatedDisk disk;
  write_tree(disk, "/saved", {{kManifestName, text}});
  std::size_t unseen = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    std::string altered = text;
    altered[at] ^= 1;
    disk.replace_bytes(Path("/saved") / kManifestName, altered);
    EXPECT_TRUE(Catalog(disk).look_at("/saved", {.checks_whole_manifests = true})->problem) << at;
    const Listing listing = Catalog(disk).resolve("/saved").front();
    if (listing.problem) continue;
    ++unseen;
    EXPECT_EQ(
        std::tie(listing.id, listing.sequence, listing.step, listing.moment.clock, listing.bytes),
        std::tuple("0123456789abcdef", 2, 400, 0, 5));
  }
  EXPECT_GT(unseen, 0);
  disk.replace_bytes(Path("/saved") / kManifestName, text.substr(0, text.size() - 1));
  EXPECT_TRUE(Catalog(disk).resolve("/saved").front().problem);
}

TEST(Manifest, ALaterFormatIsNotDamage) {
  const std::string later =
      resealed(encode_manifest(small_manifest()), R"("version": 2)", R"("version": 3)");
  const std::unique_ptr<sk_error> error(catch_errors([&] { decode_manifest(later); }));
  ASSERT_TRUE(error);
  EXPECT_EQ(error->code, SK_ERROR_MISMATCH);
  EXPECT_THAT(error->message, HasSubstr("upgrade Shardkeep"));
}

TEST(Manifest, RefusesWhatNoSaveWrites) {
  const auto refusal = [](const std::string& from, const std::string& to) {
    return message_of(
        [&] { decode_manifest(resealed(encode_manifest(small_manifest()), from, to)); });
  };
  EXPECT_THAT(refusal("own0", "/../../x"), HasSubstr("impossible file"));
  EXPECT_THAT(refusal(R"("rank":1)", R"("rank":2)"), HasSubstr("impossible file"));
  EXPECT_THAT(refusal(R"("ranks": 2)", R"("ranks": 0)"), HasSubstr("out of range"));
  EXPECT_THAT(refusal("[2,3]", "[4294967296,4294967296]"), HasSubstr("impossible shape"));
  for (const char* size : {"-1", "2.5", "1e300", "18446744073709551615", "true"}) {
    EXPECT_THAT(refusal("[2,3]", fmt::format("[{}]", size)), HasSubstr("out of range")) << size;
  }
  EXPECT_THAT(refusal(R"("ranks": 2)", R"("ranks": 4294967298)"), HasSubstr("out of range"));
  EXPECT_THAT(refusal("old.bin", "link"), HasSubstr("impossible file"));
  EXPECT_THAT(refusal("0.1", "null"), HasSubstr("malformed"));
  EXPECT_THAT(refusal(R"("ranks")", R"("step")"), HasSubstr("the key 'step' twice"));
  EXPECT_THAT(refusal("BF16", "F128"), HasSubstr("unknown dtype"));
  EXPECT_THAT(refusal("[null]", std::string(100000, '[')), HasSubstr("nested more than"));
  EXPECT_THAT(refusal(R"("step")", R"("stop")"), HasSubstr("malformed"));
}

TEST(JsonCursor, AgreesWithTheParserOnWhateverByteIsAltered) {
  const std::string text =
      R"({"a": [0, 17, {"b\"\u00e9": "x\\"}, []], "c": {}, "d": "é", "e": [1.5, null]})";
  const std::function<Json(JsonCursor&)> walk = [&](JsonCursor& json) {
    Json found = json.is_at('{') ? Json::object() : Json::array();
    if (json.is_at('{')) {
      json.object([&](std::string_view key) { found[std::string(key)] = walk(json); });
    } else if (json.is_at('[')) {
      json.array([&] { found.push_back(walk(json)); });
    } else {
      found = json.is_at('"')   ? Json(json.string())
              : json.is_at('0') ? Json(json.count("it"))
                                : json.value();
    }
    return found;
  };
  const auto outcome = [](const std::function<Json()>& read) {
    std::string shown = "refused";
    message_of([&] { shown = read().dump(); });
    return shown;
  };
  for (std::size_t at = 0; at < text.size(); ++at) {
    for (const char other : std::string_view("\"\\,:[]{} 0a\xff")) {
      std::string altered = text;
      altered[at] = other;
      const auto by_cursor = [&] {
        JsonCursor json(altered);
        Json found = walk(json);
        json.end();
        return found;
      };
      if (altered.find("0.5") != std::string::npos) continue;  // which is no count
      ASSERT_EQ(outcome(by_cursor), outcome([&] { return parse_json(altered, SK_ERROR_DAMAGED); }))
          << altered;
    }
  }
}

class Safetensors : public InDirectory {
 protected:
  std::string refusal(const std::string& json, std::size_t data_bytes) {
    const std::uint64_t length = json.size();
    files.remove(root / "f");
    write_whole_file(files, root / "f",
                     std::string(reinterpret_cast<const char*>(&length), sizeof length) + json +
                         std::string(data_bytes, '\0'));
    return message_of([&] { read_header(*files.open(root / "f")); });
  }

  static std::string entry(const char* name, const char* shape, const char* offsets) {
    return fmt::format(R"("{}":{{"dtype":"U8","shape":{},"data_offsets":{}}})", name, shape,
                       offsets);
  }
};

TEST_F(Safetensors, BytesMustFitTheShape) {
  EXPECT_THAT(refusal("{" + entry("a", "[3]", "[0,2]") + "}", 2), HasSubstr("do not fit"));
}

TEST_F(Safetensors, BytesMustLieInTheFile) {
  EXPECT_THAT(refusal("{" + entry("a", "[3]", "[0,3]") + "}", 2), HasSubstr("out of place"));
}

TEST_F(Safetensors, TensorsMustNotShareBytes) {
  EXPECT_THAT(refusal("{" + entry("a", "[2]", "[0,2]") + "," + entry("b", "[2]", "[1,3]") + "}", 3),
              HasSubstr("out of place"));
}

TEST_F(Safetensors, EveryByteMustBelongToATensor) {
  EXPECT_THAT(refusal("{" + entry("a", "[1]", "[0,1]") + "}", 2), HasSubstr("belong to no tensor"));
}

TEST_F(Safetensors, TheHeaderMustBeAnObjectOfEntries) {
  EXPECT_THAT(refusal("[]", 0), HasSubstr("no JSON object"));
  EXPECT_THAT(refusal(R"({"a":1})", 0), HasSubstr("malformed"));
}

}  // namespace
}  // namespace shardkeep
