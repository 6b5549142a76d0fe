/* A shared library that exports ENTRY, which the build sets. It gives no table, or else one that
 * has only a SIZE and a MINOR. */
#include <stddef.h>

#include "shardkeep/types.h"

SK_EXPORT const void* ENTRY(const void* host) {
  (void)host;
#ifdef SIZE
  static const uint32_t table[64] = {SIZE, MINOR};
  return table;
#else
  return NULL;
#endif
}
