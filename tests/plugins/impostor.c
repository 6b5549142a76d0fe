/* A shared library that exports ENTRY, which the build sets, and gives no table. */
#include <stddef.h>

#include "shardkeep/types.h"

SK_EXPORT const void* ENTRY(const void* host) {
  (void)host;
  return NULL;
}
