/* Only compiled, to hold the manual's example to the headers. */
#include "shardkeep/trainer.h"

sk_error* add_boxes(sk_state* state, sk_object object, float* weight, int64_t rank) {
#include "boxes_example.inc"
  object.tensors = boxes;
  object.tensor_count = 2;
  return sk_state_add(state, &object);
}
