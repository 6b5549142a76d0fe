// The store for s3://, in the requests that S3, R2, GCS and MinIO all document.
#include <algorithm>
#include <boost/property_tree/xml_parser.hpp>
#include <sstream>

#include "client.h"
#include "shardkeep/abi.hpp"
#include "shardkeep/store.h"

struct sk_bucket : s3::Client {
  using Client::Client;
};

struct sk_upload {
  s3::Client& client;
  const std::string key;
  const std::string id;
  std::mutex mutex;
  std::map<std::uint64_t, std::string> tags;  // by part
  std::uint64_t bytes = 0;
  bool is_finished = false;
};

namespace s3 {
namespace {

using Xml = boost::property_tree::ptree;

constexpr std::uint64_t kLargestCopy = 5'000'000'000;
constexpr std::uint64_t kCopiedPartBytes = std::uint64_t{1} << 30;

const sk_store_host* host;

Xml root_of(const Response& response) {
  std::istringstream text(response.check().body);
  Xml document;
  boost::property_tree::read_xml(text, document, boost::property_tree::xml_parser::no_comments);
  if (document.empty()) throw Failure("the answer to " + response.operation + " is empty");
  return document.front().second;
}

void add(sk_entries* entries, const std::string& key, std::uint64_t bytes, const std::string& tag) {
  const sk_entry entry{sizeof entry, tag.empty() && key.ends_with('/'), key.c_str(), bytes,
                       tag.c_str()};
  host->add_entry(entries, &entry);
}

const Response& unless_changed(const Response& response, std::uint32_t code) {
  if (response.status == 412 || response.error == "NoSuchKey") {
    throw Failure("it has changed", code);
  }
  return response.check();
}

std::string range_of(std::uint64_t offset, std::uint64_t bytes) {
  return "bytes=" + std::to_string(offset) + '-' + std::to_string(offset + bytes - 1);
}

std::string_view view_of(const void* data, std::uint64_t bytes) {
  return {static_cast<const char*>(data), bytes};
}

void open_bucket(const sk_bucket_setup* given, sk_bucket** bucket) {
  const sk_bucket_setup setup = shardkeep::read_sized(given);
  *bucket = new sk_bucket(setup.name, setup.timeout_seconds,
                          [setup] { return setup.is_hurried(setup.context) != 0; });
}

void look_up(sk_bucket* bucket, const char* key, sk_entries* found) {
  const Response response = bucket->send({"HeadObject", "HEAD", key});
  if (response.status == 404) return;
  add(found, key, std::stoull(response.check().header("content-length")), response.header("etag"));
}

void list(sk_bucket* bucket, const char* prefix, std::uint32_t recurses, std::uint64_t enough,
          sk_entries* found) {
  Request request{"ListObjectsV2", "GET", "", {{"list-type", "2"}, {"prefix", prefix}}};
  if (recurses == 0) request.query["delimiter"] = "/";
  if (enough > 0) request.query["max-keys"] = std::to_string(enough);
  for (std::uint64_t count = 0; enough == 0 || count < enough;) {
    const Xml page = root_of(bucket->send(request));
    for (const auto& [kind, one] : page) {
      if (kind != "Contents" && kind != "CommonPrefixes") continue;
      add(found, one.get("Key", one.get("Prefix", "")), one.get<std::uint64_t>("Size", 0),
          one.get("ETag", ""));
      ++count;
    }
    if (page.get("IsTruncated", "") != "true") return;
    request.query["continuation-token"] = page.get<std::string>("NextContinuationToken");
  }
}

void read_range(sk_bucket* bucket, const char* key, const char* version, std::uint64_t offset,
                void* data, std::uint64_t bytes) {
  const Fields headers{{"Range", range_of(offset, bytes)}, {"If-Match", version}};
  const std::span into(static_cast<std::uint8_t*>(data), bytes);
  unless_changed(bucket->send({"GetObject", "GET", key, {}, headers, {}, into}), SK_ERROR_ABSENT);
}

void write_object(sk_bucket* bucket, const char* key, const void* data, std::uint64_t bytes,
                  const char* expected, sk_entries* written) {
  Request request{"PutObject", "PUT", key, {}, {}, view_of(data, bytes)};
  if (expected != nullptr) {
    request.headers =
        *expected == '\0' ? Fields{{"If-None-Match", "*"}} : Fields{{"If-Match", expected}};
  }
  add(written, key, bytes, unless_changed(bucket->send(request), SK_ERROR_MISMATCH).header("etag"));
}

void remove_object(sk_bucket* bucket, const char* key) {
  const Response response = bucket->send({"DeleteObject", "DELETE", key});
  if (response.error != "NoSuchKey") response.check();  // which only GCS says
}

void begin_upload(sk_bucket* bucket, const char* key, sk_upload** upload) {
  const Xml result =
      root_of(bucket->send({"CreateMultipartUpload", "POST", key, {{"uploads", ""}}}));
  *upload = new sk_upload{*bucket, key, result.get<std::string>("UploadId")};
}

Fields query_for_part(const sk_upload& upload, std::uint64_t number) {
  return {{"partNumber", std::to_string(number + 1)}, {"uploadId", upload.id}};
}

void note_part(sk_upload& upload, std::uint64_t number, std::uint64_t bytes, std::string tag) {
  const std::lock_guard lock(upload.mutex);
  upload.tags[number] = std::move(tag);
  upload.bytes += bytes;
}

void write_part(sk_upload* upload, std::uint64_t number, std::uint64_t /*offset*/, const void* data,
                std::uint64_t bytes) {
  const Response response = upload->client.send({"UploadPart",
                                                 "PUT",
                                                 upload->key,
                                                 query_for_part(*upload, number),
                                                 {},
                                                 view_of(data, bytes)});
  note_part(*upload, number, bytes, response.check().header("etag"));
}

void finish_upload(sk_upload* upload) {
  Xml parts;
  for (const auto& [number, tag] : upload->tags) {
    Xml& part = parts.add_child("CompleteMultipartUpload.Part", {});
    part.put("PartNumber", number + 1);
    part.put("ETag", tag);
  }
  std::ostringstream text;
  boost::property_tree::write_xml(text, parts);
  const std::string body = text.str();
  Client& client = upload->client;
  const Response response = client.send({"CompleteMultipartUpload",
                                         "POST",
                                         upload->key,
                                         {{"uploadId", upload->id}},
                                         {{"Content-Type", "application/xml"}},
                                         body});
  // That is also what a retry hears after the first answer was lost.
  upload->is_finished = response.error == "NoSuchUpload" &&
                        client.send({"HeadObject", "HEAD", upload->key}).header("content-length") ==
                            std::to_string(upload->bytes);
  if (!upload->is_finished) response.check();
  upload->is_finished = true;
}

void abort_upload(Client& client, const std::string& key, const std::string& id) {
  const Response response =
      client.send({"AbortMultipartUpload", "DELETE", key, {{"uploadId", id}}});
  if (response.error != "NoSuchUpload") response.check();
}

void end_upload(sk_upload* given) noexcept {
  const std::unique_ptr<sk_upload> upload(given);
  try {
    if (!upload->is_finished) abort_upload(upload->client, upload->key, upload->id);
  } catch (const std::exception&) {
    return;  // core has all of a failed save's uploads aborted later
  }
}

void abort_uploads(sk_bucket* bucket, const char* prefix) {
  Request request{"ListMultipartUploads", "GET", "", {{"uploads", ""}}};
  // MinIO takes a prefix for a whole key.
  if (bucket->is_of_aws()) request.query["prefix"] = prefix;
  while (true) {
    const Xml page = root_of(bucket->send(request));
    for (const auto& [kind, one] : page) {
      const std::string key = one.get("Key", "");
      if (kind == "Upload" && key.starts_with(prefix)) {
        abort_upload(*bucket, key, one.get<std::string>("UploadId"));
      }
    }
    if (page.get("IsTruncated", "") != "true") return;
    request.query["key-marker"] = page.get<std::string>("NextKeyMarker");
    request.query["upload-id-marker"] = page.get("NextUploadIdMarker", "");
  }
}

void copy(sk_bucket* bucket, const sk_entry* given, const char* to) {
  const sk_entry from = shardkeep::read_sized(given);
  Fields headers{{"x-amz-copy-source", encode('/' + bucket->bucket() + '/' + from.key, true)},
                 {"x-amz-copy-source-if-match", from.version}};
  if (from.bytes <= kLargestCopy) {
    unless_changed(bucket->send({"CopyObject", "PUT", to, {}, headers}), SK_ERROR_ABSENT);
    return;
  }
  sk_upload* begun = nullptr;
  begin_upload(bucket, to, &begun);
  const std::unique_ptr<sk_upload, void (*)(sk_upload*)> upload(begun, end_upload);
  for (std::uint64_t number = 0; upload->bytes < from.bytes; ++number) {
    const std::uint64_t bytes = std::min(kCopiedPartBytes, from.bytes - upload->bytes);
    headers["x-amz-copy-source-range"] = range_of(upload->bytes, bytes);
    const Response response =
        bucket->send({"UploadPartCopy", "PUT", to, query_for_part(*upload, number), headers});
    const Xml result = root_of(unless_changed(response, SK_ERROR_ABSENT));
    note_part(*upload, number, bytes, result.get<std::string>("ETag"));
  }
  finish_upload(upload.get());
}

template <auto Function, typename... Arguments>
sk_error* hook(Arguments... arguments) noexcept {
  try {
    Function(arguments...);
    return nullptr;
  } catch (const Failure& failure) {
    return host->create_error(failure.code, failure.what());
  } catch (const std::exception& error) {
    return host->create_error(SK_ERROR_IO, error.what());
  }
}

}  // namespace
}  // namespace s3

const sk_store* shardkeep_store_v1(const sk_store_host* given) {
  using namespace s3;
  static const sk_store store{
      .struct_size = sizeof store,
      .abi_minor = SK_ABI_MINOR,
      .scheme = "s3",
      .summary = "Amazon S3, and servers with its interface",
      .open = hook<open_bucket>,
      .close = [](sk_bucket* bucket) { delete bucket; },
      .look_up = hook<look_up>,
      .list = hook<list>,
      .read = hook<read_range>,
      .write = hook<write_object>,
      .remove = hook<remove_object>,
      .begin_upload = hook<begin_upload>,
      .write_part = hook<write_part>,
      .finish_upload = hook<finish_upload>,
      .end_upload = end_upload,
      .abort_uploads = hook<abort_uploads>,
      .copy = hook<copy>,
  };
  host = given;
  return &store;
}
