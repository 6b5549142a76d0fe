/* The ABI of a store plugin, since ABI 1.1. It is a shared library that exports shardkeep_store_v1
 * and never links core. It moves objects to and from the buckets of one URL scheme; core has the
 * commit, the checksums and the threads. The rules in types.h hold here too.
 */
#ifndef SHARDKEEP_STORE_H
#define SHARDKEEP_STORE_H

#include "shardkeep/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A plugin's own state, for one bucket. Core uses it only in the process that opened it. */
typedef struct sk_bucket sk_bucket;

/* A plugin's own state, for one object that is written in parts. */
typedef struct sk_upload sk_upload;

/* What a hook has found so far. Valid during that hook. */
typedef struct sk_entries sk_entries;

/* An object, or a prefix that several share. */
typedef struct sk_entry {
  uint32_t struct_size;
  uint32_t is_prefix; /* 1 if only `key` is set, which then ends in '/' */
  const char* key;
  uint64_t bytes;
  /* The same from every hook, and another once the object has other bytes, as an ETag is. */
  const char* version;
} sk_entry;

/* What core lends a store. Valid for the life of the process. */
typedef struct sk_store_host {
  uint32_t struct_size;
  uint32_t abi_minor;
  sk_error* (*create_error)(uint32_t code, const char* message);
  void (*add_entry)(sk_entries* entries, const sk_entry* entry);
} sk_store_host;

typedef struct sk_bucket_setup {
  uint32_t struct_size;
  uint32_t reserved;
  const char* name;       /* what follows "://", up to the next '/' */
  double timeout_seconds; /* control.timeout, from which to derive every deadline */
  /* Nonzero once the user has pressed Ctrl-C, or the job is failing. A hook that has waited for a
   * few seconds should call it, on its own thread, several times a second, and then give up. */
  uint32_t (*is_hurried)(void* context);
  void* context; /* valid until `close` */
} sk_bucket_setup;

/* Hooks block, and are called from many threads at once. They retry what may pass, and fail with
 * SK_ERROR_IO and a message that has no secret in it. Core adds the URL. A read sees every write
 * that has returned. Keys have no empty name between their slashes. */
typedef struct sk_store {
  uint32_t struct_size;
  uint32_t abi_minor;  /* SK_ABI_MINOR when the plugin was built */
  const char* scheme;  /* in lower case: "s3" */
  const char* summary; /* one line for `shardkeep plugins` */

  sk_error* (*open)(const sk_bucket_setup* setup, sk_bucket** bucket);
  void (*close)(sk_bucket* bucket);

  /* Adds the object's entry, if there is such an object. */
  sk_error* (*look_up)(sk_bucket* bucket, const char* key, sk_entries* found);
  /* Adds, in any order, the objects whose keys begin with `prefix`, which is empty or ends in '/'.
   * Unless it `recurses`, those with a further '/' are given as prefixes up to that, at least once.
   * It may stop after `enough` entries, if that is not 0. A missing bucket is an error. */
  sk_error* (*list)(sk_bucket* bucket, const char* prefix, uint32_t recurses, uint64_t enough,
                    sk_entries* found);
  /* Reads from 1 byte to 64 MiB, all within the object. Fails with SK_ERROR_ABSENT if the key no
   * longer has that version. */
  sk_error* (*read)(sk_bucket* bucket, const char* key, const char* version, uint64_t offset,
                    void* data, uint64_t bytes);
  /* Replaces the object in one step, and adds its entry once it is durable. Unless `expected` is
   * NULL, it fails with SK_ERROR_MISMATCH if the key has another version than that, where ""
   * stands for no object. Core finds out if a server ignores this condition. */
  sk_error* (*write)(sk_bucket* bucket, const char* key, const void* data, uint64_t bytes,
                     const char* expected, sk_entries* written);
  /* The object need not exist. */
  sk_error* (*remove)(sk_bucket* bucket, const char* key);

  /* A large object is written in parts, of which several are under way at once. They count from 0,
   * and all but the last have the same size, of at least 5 MiB. */
  sk_error* (*begin_upload)(sk_bucket* bucket, const char* key, sk_upload** upload);
  sk_error* (*write_part)(sk_upload* upload, uint64_t number, uint64_t offset, const void* data,
                          uint64_t bytes);
  /* Replaces the object in one step, and returns once it is durable. */
  sk_error* (*finish_upload)(sk_upload* upload);
  /* Always comes last, and discards the parts unless the upload was finished. */
  void (*end_upload)(sk_upload* upload);

  /* Optional. Discards the parts of all uploads, by any process, of keys that begin with this. */
  sk_error* (*abort_uploads)(sk_bucket* bucket, const char* prefix);
  /* Optional. Copies an object within the server, and fails as `read` does. Without it, core
   * uploads frozen weights with every save. */
  sk_error* (*copy)(sk_bucket* bucket, const sk_entry* from, const char* to);
} sk_store;

/* The one function that a store exports. The result lives as long as the process. */
SK_EXPORT const sk_store* shardkeep_store_v1(const sk_store_host* host);

#ifdef __cplusplus
}
#endif

#endif
