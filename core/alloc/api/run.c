/* The public functions for what names a run's files: its name, its folder, its progress and the version. */
#include "alloc/api/lookup.h"

int moonpool_set_run_name(moonpool *allocator, const char *name) {
  MP_REQUIRE_USABLE(allocator);
  if (!name || strlen(name) >= sizeof allocator->run.name)
    return MP_MISUSE("a run's name is a string of up to 255 bytes");
  mp_spin_lock(&allocator->run_lock, MP_RUN_LOCK);
  memcpy(allocator->run.name, name, strlen(name) + 1);
  mp_spin_unlock(&allocator->run_lock, MP_RUN_LOCK);
  return MOONPOOL_OK;
}

int moonpool_set_run_folder(moonpool *allocator, const char *folder) {
  MP_REQUIRE_USABLE(allocator);
  if (!folder || *folder != '/' || strlen(folder) >= sizeof allocator->run_folder)
    return MP_MISUSE("a run's folder is an absolute path of up to %d bytes", PATH_MAX - 1);
  mp_spin_lock(&allocator->run_lock, MP_RUN_LOCK);
  memcpy(allocator->run_folder, folder, strlen(folder) + 1);
  mp_spin_unlock(&allocator->run_lock, MP_RUN_LOCK);
  return MOONPOOL_OK;
}

int moonpool_set_progress(moonpool *allocator, const moonpool_progress *progress) {
  MP_REQUIRE_USABLE(allocator);
  MP_REQUIRE_STRUCT(progress);
  mp_spin_lock(&allocator->run_lock, MP_RUN_LOCK);
  allocator->run.progress = *progress;
  mp_spin_unlock(&allocator->run_lock, MP_RUN_LOCK);
  return MOONPOOL_OK;
}

const char *moonpool_version(void) { return MOONPOOL_VERSION; }
