/* The public functions that need Lua or the writer. */
#include "script/script.h"
#include "script/writer/save.h"
#include "support/error.h"

int moonpool_load_policy(moonpool *allocator, const char *policy) {
  MP_REQUIRE_USABLE(allocator);
  if (!policy) return MP_MISUSE("the policy is NULL");
  return mp_load_script(allocator, &(mp_script_options){.policy = policy});
}

int moonpool_save_snapshot(moonpool *allocator, const char *path) {
  MP_REQUIRE_USABLE(allocator);
  if (!path || !*path) return MP_MISUSE("moonpool_save_snapshot needs a path");
  mp_script_origin origin = mp_origin_of_script(allocator);
  return mp_save_snapshot(allocator, path, origin.name, NULL);
}

int moonpool_save_named_snapshot(moonpool *allocator, const char *name, char *path) {
  MP_REQUIRE_USABLE(allocator);
  if (!name || !*name || !path) return MP_MISUSE("moonpool_save_named_snapshot needs a name, and room for a path");
  mp_script_origin origin = mp_origin_of_script(allocator);
  return mp_save_snapshot(allocator, name, origin.name, path);
}

int moonpool_flush_files(moonpool *allocator) {
  MP_REQUIRE_USABLE(allocator);
  mp_file_writer *writer = mp_writer_of(allocator);
  if (writer) writer->drain(writer);
  return MOONPOOL_OK;
}
