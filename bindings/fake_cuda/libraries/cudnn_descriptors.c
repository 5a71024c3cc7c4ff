/* Keeps the attributes of cuDNN's descriptors. One that is set as another's attribute lives as long as that. */
#include "bindings/fake_cuda/libraries/cudnn_descriptors.h"

#include <string.h>

size_t attribute_element_bytes(int type) {
  switch (type) {
    case TYPE_BOOLEAN:
    case TYPE_CHAR:
      return 1;
    case TYPE_HANDLE:
    case TYPE_INT64:
    case TYPE_DOUBLE:
    case TYPE_POINTER:
    case TYPE_DESCRIPTOR:
      return 8;
    case TYPE_FRACTION:
      return 16;
    default:
      return 4;
  }
}

descriptor *new_descriptor(int kind) {
  descriptor *made = malloc(sizeof *made);
  if (made) *made = (descriptor){.kind = kind, .references = 1};
  return made;
}

descriptor *retain(descriptor *shared) {
  if (shared) shared->references++;
  return shared;
}

void release(descriptor *shared) {
  if (!shared || --shared->references) return;
  for (attribute *old = shared->attributes, *next; old; old = next) {
    next = old->next;
    for (size_t i = 0; old->type == TYPE_DESCRIPTOR && i < old->count; i++) release((descriptor *)old->values[i]);
    free(old);
  }
  free(shared);
}

/* The list is in the order of the calls, so a later value of an attribute follows an earlier one. */
int set_attribute(descriptor *owner, int name, int type, size_t count, const void *values) {
  size_t size = count * attribute_element_bytes(type);
  attribute *made = calloc(1, sizeof *made + mp_round_up(size + 1, sizeof *made->values)), **end = &owner->attributes;
  if (!made) return ALLOC_FAILED;
  *made = (attribute){.name = name, .type = type, .count = count};
  if (size) memcpy(made->values, values, size);
  for (size_t i = 0; type == TYPE_DESCRIPTOR && i < count; i++) retain((descriptor *)made->values[i]);
  while (*end) end = &(*end)->next;
  *end = made;
  return 0;
}

int copy_attributes(descriptor *to, const descriptor *from) {
  int failure = 0;
  for (const attribute *each = from->attributes; each && !failure; each = each->next)
    failure = set_attribute(to, each->name, each->type, each->count, each->values);
  to->is_final = from->is_final;
  return failure;
}

const attribute *find_attribute(const descriptor *owner, int name) {
  const attribute *found = NULL;
  for (const attribute *each = owner ? owner->attributes : NULL; each; each = each->next) {
    if (each->name == name) found = each;
  }
  return found;
}

descriptor *find_descriptor(const descriptor *owner, int name, size_t index) {
  const attribute *found = find_attribute(owner, name);
  return found && found->type == TYPE_DESCRIPTOR && index < found->count ? (descriptor *)found->values[index] : NULL;
}
