/* Serving a request from host pages. */
#include "alloc/serve/spill.h"

#include <stdio.h>

#include "alloc/backing/mapping.h"
#include "alloc/backing/plan.h"
#include "alloc/policy/ask.h"
#include "alloc/serve/host_pages.h"
#include "alloc/streams/away.h"
#include "alloc/sync/gate.h"
#include "support/error.h"

bool mp_recipe_on_host(mp_pools *pools, const mp_recipe *recipe, mp_recipe *out) {
  const mp_heap *own = recipe->heap;
  mp_heap *heap = mp_heap_of(pools, mp_pool_of(own), recipe->key.stream, own->kind, MP_ON_HOST);
  *out = (mp_recipe){recipe->key, recipe->size_class, heap, recipe->rounded, SIZE_MAX, MP_BLOCK_UNIT};
  return heap;
}

/* Pages of the policy's size, and no byte more of them than is needed. */
static mp_growth exact_growth(mp_device *device, const mp_miss *miss) {
  mp_miss mapped = *miss;
  mapped.plain = false;
  size_t granularity = device->gpu.granularity;
  mp_growth growth = mp_ask_grow(&device->view, &mapped, true);
  return (mp_growth){
      .page = growth.page, .unit = granularity, .stitch = granularity, .remember = growth.remember, .may_unmap = true};
}

/* Idle host pages that the request cannot use may be what fills the budget. */
static int grow_within_budget(mp_device *device, const mp_recipe *recipe, const mp_growth *growth, mp_refusal *refusal,
                              uintptr_t *address) {
  int status = mp_grow_mapped(recipe, growth, refusal, address);
  if (status != MOONPOOL_ERROR_OOM) return status;
  status = mp_release_idle_host_pages(device, MP_FOREVER);
  if (status || device->backing.releases.count) return status;
  status = mp_grow_mapped(recipe, growth, refusal, address);
  return status == MOONPOOL_ERROR_OOM ? MOONPOOL_OK : status;
}

/* Gives the request's heap all the pages that it needs and the device can spare. MOONPOOL_ERROR_OOM, with nothing done,
 * means that the rest would be over the budget. */
static int take_what_is_left(mp_device *device, const mp_recipe *recipe, const mp_growth *growth, size_t headroom) {
  size_t free_bytes, unit = growth->unit;
  if (MP_DRIVE(&device->gpu, available, &free_bytes)) free_bytes = 0;
  free_bytes = mp_excess(free_bytes, headroom);
  const mp_ledger *ledger = &device->cache.ledger;
  mp_plan plan = {0};
  mp_lock(&device->cache);
  if (recipe->heap->kind == MP_LARGE) mp_plan_spill(recipe->heap->arena, recipe, growth, &plan);
  size_t missing = recipe->rounded - mp_size_of_parts(&plan, plan.part_count - plan.host_parts);
  size_t room = mp_excess(mp_limit_bytes(ledger), mp_reserved_bytes(ledger) + device->backing.awaited_bytes);
  size_t host_room = mp_excess(device->backing.host_budget, mp_host_live_bytes(&device->pools));
  mp_unlock(&device->cache);
  size_t size = recipe->heap->kind == MP_LARGE ? mp_min(free_bytes, room) / unit * unit : 0;
  size = mp_min(size, mp_round_up(missing, unit));
  if (mp_excess(missing, size) > host_room) return MOONPOOL_ERROR_OOM;
  /* The driver can refuse the last of what it says is free. */
  int status = MOONPOOL_ERROR_OOM;
  for (size_t less = growth->page; size && status == MOONPOOL_ERROR_OOM && !device->backing.releases.count; less *= 2) {
    status = mp_add_idle_pages(recipe->heap, size, growth->page);
    size = mp_excess(size, less);
  }
  return status == MOONPOOL_ERROR_OOM ? MOONPOOL_OK : status;
}

/* With captures excluded. */
static int spill(mp_device *device, const mp_recipe *recipe, mp_oom_question *oom, uintptr_t *address) {
  int status = mp_flush_releases(&device->backing, MP_FOREVER);
  if (status || device->backing.releases.count) return status;
  mp_growth growth = exact_growth(device, &oom->miss);
  mp_recipe on_host;
  mp_lock(&device->cache);
  bool has_heap = mp_recipe_on_host(&device->pools, recipe, &on_host);
  mp_unlock(&device->cache);
  if (!has_heap) return MP_NO_HOST_MEMORY();
  growth.spill_to = on_host.heap;
  growth.remember = mp_max(growth.remember, recipe->heap->arena->stitch_bytes + 2 * recipe->rounded);
  oom->host_budget = mp_update_host_budget(device);
  mp_refusal refusal = {.by_limit = true};
  status = take_what_is_left(device, recipe, &growth, oom->may_use_headroom ? 0 : mp_headroom(device));
  if (!status && !device->backing.releases.count)
    status = grow_within_budget(device, recipe, &growth, &refusal, address);
  oom->spill_refusal = refusal.by_limit ? MP_OVER_BUDGET : refusal.is_unmappable ? MP_NOT_MAPPABLE : MP_HOST_IS_FULL;
  return status == MOONPOOL_ERROR_OOM ? MOONPOOL_OK : status;
}

/* Whether graphs, legacy IPC and network cards can use host pages is not known. */
int mp_spill(mp_device *device, const mp_recipe *recipe, mp_oom_question *oom, uintptr_t *address) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  *address = 0;
  device->view.spills = true;
  if (!mp_has_host_pages(device) || device->backing.mapping_refused || mp_is_closed(recipe->heap->arena))
    return MOONPOOL_OK;
  if (recipe->heap->pool_id) {
    oom->spill_refusal = MP_NOT_IN_POOL;
  } else if (recipe->heap->medium == MP_PLAIN) {
    oom->spill_refusal = MP_NOT_IN_PLAIN;
  } else if (!mp_exclude_captures(&device->gpu, recipe->heap->stream)) {
    oom->spill_refusal = MP_NOT_IN_CAPTURE;
  } else {
    int status = spill(device, recipe, oom, address);
    mp_admit_captures(&device->gpu);
    return status;
  }
  return MOONPOOL_OK;
}

int mp_place_on_host(mp_device *device, const mp_recipe *recipe, const mp_miss *miss, uintptr_t *address) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path) && recipe->heap->medium == MP_ON_HOST);
  *address = 0;
  if (!mp_has_host_pages(device) || device->backing.mapping_refused || mp_is_closed(recipe->heap->arena) ||
      !mp_exclude_captures(&device->gpu, recipe->heap->stream))
    return MOONPOOL_OK;
  int status = mp_flush_releases(&device->backing, MP_FOREVER);
  mp_growth growth = exact_growth(device, miss);
  growth.may_unmap = false;
  mp_update_host_budget(device);
  mp_refusal refusal = {0};
  if (!status && !device->backing.releases.count) status = mp_grow_mapped(recipe, &growth, &refusal, address);
  mp_admit_captures(&device->gpu);
  if (status == MOONPOOL_ERROR_OOM && !refusal.is_unmappable && !device->host_pages.has_refused) {
    device->host_pages.has_refused = true;
    fprintf(stderr,
            "moonpool: GPU %d has used up its host memory, whose budget is %s, so what the policy places there "
            "now lies on the device\n",
            device->gpu.ordinal, mp_format_size(device->backing.host_budget).text);
  }
  return status == MOONPOOL_ERROR_OOM ? MOONPOOL_OK : status;
}
