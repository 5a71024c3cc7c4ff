-- Faults for `make mutants` to plant: what goes wrong, the file, a text that occurs once in it, and what replaces that.

local mutants = {}

local function mutant(name, file, old, new)
  mutants[#mutants + 1] = { name = name, path = "core/alloc/" .. file, old = old, new = new }
end

mutant("a missed merge", "blocks/blocks.h", "if (mp_can_merge(block, block->next)) {", "if (false) {")
mutant("bytes with two owners, in a split", "blocks/blocks.h", "block->address + size;", "block->address + size - 512;")
mutant(
  "bytes with two owners, through a stitch that is mapped to the wrong pages",
  "backing/mapping.c",
  "&arena->pages.items[mp_page_index(arena, run.address)], run.size",
  "&arena->pages.items[mp_page_index(arena, t->plan.parts[0].address)], run.size"
)
mutant(
  "bytes with two owners, where a stitch's last run reaches over its first",
  "backing/stitches.c",
  "if (at && runs[at].address < MP_END(runs) &&",
  "if (false &&"
)
mutant(
  "an early reuse: an event is not waited for",
  "streams/pending.c",
  "if (!outcome) finish(",
  "if (outcome < 2) finish("
)
mutant(
  "an early reuse: only one stream's use is recorded",
  "streams/pending.c",
  "if (use->stream == stream) return MOONPOOL_OK;",
  "return MOONPOOL_OK;"
)
mutant(
  "an early reuse: memory is borrowed unsettled",
  "streams/borrow.c",
  "if (!has_settled(pools, idle->items[i])) return false;",
  ""
)
mutant(
  "an early reuse: another stream's block counts as common",
  "blocks/holes.h",
  "(block->heap == heap || block->heap == heap->common)",
  "(block->heap == heap || heap->common)"
)
mutant(
  "an early reuse: a hole's blocks join under the older stamp",
  "blocks/holes.c",
  "if (next->stamp.epoch > block->stamp.epoch) block->stamp = next->stamp;",
  ""
)
mutant(
  "an early reuse: a graph's stream lends",
  "streams/borrow.c",
  "own->common && !heap->stream->serves_graph;",
  "own->common;"
)
mutant(
  "a common block is released on a stream fence's word",
  "streams/borrow.c",
  "  heap->common = common;\n",
  "  heap->common = common;\n  for (size_t i = 0; i < idle->count; i++) idle->items[i]->stamp.epoch = 0;\n"
)
mutant(
  "a plain segment is divided between streams",
  "blocks/holes.c",
  "if (block && !mp_is_plain_segment(block)) {",
  "if (block) {"
)
mutant("a busy stream hoards common blocks", "blocks/holes.c", "keeps = cache->sharing.gpu_is_behind ||", "keeps =")
mutant("a graph's stream hoards common blocks", "blocks/blocks.h", "return heap->stream->serves_graph ||", "return")
mutant("a closer common block is passed over", "blocks/index.h", "if (!best) return false;", "if (other) return false;")
mutant(
  "a free adopts no common neighbour",
  "blocks/blocks.h",
  "mp_adopt_neighbours(cache, block);\n  block->stamp",
  ";\n  block->stamp"
)
mutant("a small free adopts a large neighbour", "blocks/blocks.c", "<= mp_working_set(heap)", "<= SIZE_MAX")
mutant("a turn's end shares nothing", "serve/hot.c", "if (!status && ended_turn)", "if (false && ended_turn)")
mutant(
  "an early reuse: a merge forgets the newer stamp",
  "blocks/blocks.c",
  "neighbours[i]->stamp.epoch > block->stamp.epoch",
  "false"
)
mutant(
  "an early reuse: a fence covers later frees",
  "sync/fence.c",
  "= slow_path->cache->epoch++;",
  "= ++slow_path->cache->epoch;"
)
mutant("a segment is released under its work", "backing/shrink.c", "release, block->stamp.epoch);", "release, 0);")
mutant("pages are released while a stitch maps them", "backing/shrink.c", "mp_unstitch(arena, pages);", "")
mutant("a graph's segments are released", "serve/candidates.c", "&& !pool->captured && !pool", "&& !pool")
mutant("a graph's stitch is forgotten", "backing/stitches.c", "&& !stitch->captured &&", "&&")
mutant("a capture is spoilt", "sync/gate.c", "  gpu->captures++;\n", "")
mutant("a peer cannot reach a stitch", "backing/arena.c", "!outcome && at < arena->stitches.count", "false")
mutant("the limit is ignored", "backing/mapping.c", "if (refusal->by_limit || is_absurd)", "if (is_absurd)")
mutant("a private pool spills", "serve/spill.c", "if (recipe->heap->pool_id) {", "if (false) {")
mutant(
  "a region sleeps under its work",
  "serve/regions.c",
  "status ? MP_DRIVER_OK : mp_fence_settle",
  "true ? MP_DRIVER_OK : mp_fence_settle"
)
mutant("a region wakes with the wrong bytes", "backing/sleep.c", "edge->address - backup->extent.address);", "0);")
mutant("a sleeping region serves a request", "serve/miss.c", "if (!arena->region ||", "if (true ||")
mutant("a policy's rounding is trusted", "policy/ask.c", "return rounded >= least &&", "return rounded &&")
mutant(
  "a failed growth leaks its pages",
  "backing/mapping.c",
  "if (outcome) undo(t);",
  "if (outcome && !t->stitch) undo(t);"
)
mutant("a failed release is forgotten", "backing/releases.c", "done += !outcome;", "done++;")
mutant(
  "a refused segment leaks its host memory",
  "backing/segments.c",
  "  free(segment);\n  return outcome ==",
  "  return outcome =="
)
mutant(
  "a sticky error is taken for an OOM",
  "sync/gpu.c",
  "MP_DRIVER_STICKY ? MOONPOOL_ERROR_STICKY",
  "MP_DRIVER_STICKY ? MOONPOOL_ERROR_OOM"
)
mutant(
  "a dead pool's recipes are kept",
  "streams/pools.c",
  "if (stale_recipes) mp_memo_clear(&pools->cache->memo);",
  ""
)
mutant(
  "the index misses the best fit",
  "blocks/index.h",
  "bool fits = node->size >= size;",
  "bool fits = node->size > size;"
)
mutant(
  "a driver call under the lock",
  "serve/collect.c",
  "  mp_unlock(&device->cache);\n  return mp_flush_releases(&device->backing, timeout_us);",
  [[
  int status = mp_flush_releases(&device->backing, 0);
  mp_unlock(&device->cache);
  return status;]]
)
mutant(
  "a dropped lock: the device's, around an event",
  "blocks/cache.c",
  "  mp_lock(cache);\n  mp_ring_push(&cache->ledger.ring, action, 0, value, 0);\n  mp_unlock(cache);",
  "  mp_ring_push(&cache->ledger.ring, action, 0, value, 0);"
)
mutant(
  "a dropped lock: the policy's, around a hook",
  "policy/ask.c",
  "  if (policy && policy->grow) policy->grow(policy, miss, &growth);\n  mp_unlock_policy(view->state);",
  "  mp_unlock_policy(view->state);\n  if (policy && policy->grow) policy->grow(policy, miss, &growth);"
)
mutant(
  "a dropped lock: the slow-path lock, around a release",
  "serve/collect.c",
  "  if (!pool) device->backing.mapping_refused = false;\n",
  "  mp_unlock_slow_path(&device->slow_path);\n  mp_release_cache(device, NULL, (mp_scope){0}, false);\n"
    .. "  mp_lock_slow_path(&device->slow_path);\n"
)
mutant("sharing: what was given is taken back at once", "serve/remedies.c", "  mp_await_claim(device);\n", "")
mutant("sharing: a wake leaves its region on offer", "serve/regions.c", "  region->offer = MP_NOT_OFFERED;\n", "")
mutant(
  "sharing: the host's process ids are taken for ours",
  "serve/holders.c",
  "if (has_our_ids(",
  "if (true || has_our_ids("
)

return mutants
