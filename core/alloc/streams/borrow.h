/* Moving idle memory of the default pool between streams.
 *
 * A block that has settled belongs to no stream. It goes to the *common heap* of its kind and medium, where a request
 * finds it without the policy or the driver. So one fence pays for many requests. The block keeps its stamp, since a
 * stream fence is not enough for a release. A heap sees the common one only after a miss of its own, at which the host
 * has had its chance to declare the stream.
 *
 * Blocks are shared at a miss, and also when a stream's *turn* ends and another's begins. Misses depend on where blocks
 * lie, so with those alone a job that repeats itself would never repeat its layout, and would stitch for ever. For the
 * same reason smaller turns count once a quarter of the room for stitches is used. At half, a busy stream keeps what it
 * needs, where old stitches cannot be unmapped. */
#pragma once

#include "alloc/streams/pools.h"

/* With the slow-path lock, and no lock, after each answer of `grow`. If that was to borrow and another stream has idle
 * blocks like this heap's, it advances the fence and shares what has settled. Not while a capture may be open. */
void mp_share_at_miss(mp_pools *pools, mp_heap *own, const mp_growth *growth);

/* Until the policy answers otherwise, sharing goes on without it. Under the lock, these two give the common heap to
 * pass to mp_share(), or NULL: for any request after a turn has ended, and for a miss while the GPU keeps up. */
mp_heap *mp_take_ended_turn(mp_pools *pools, uintptr_t stream);
mp_heap *mp_worth_sharing(mp_pools *pools, const mp_heap *own);

/* With no lock. */
void mp_share(mp_pools *pools, mp_heap *common, mp_stream *asking);

/* Under the lock: how much mp_borrow_all() would move. */
size_t mp_borrowable(mp_pools *pools, const mp_recipe *recipe);

/* With the slow-path lock, and no lock: takes all of the other streams' idle memory that could serve a request, and
 * makes its stream wait for them. It does nothing while a capture may be open. */
int mp_borrow_all(mp_pools *pools, const mp_recipe *recipe);

/* With the slow-path lock and the lock: joins settled idle neighbours of different streams, which can hold a whole page
 * between them. */
void mp_merge_settled(mp_pools *pools, mp_arena *arena);
