/* A job for the REPL's specs: it allocates on the fake device, and leaks 4 KiB a step, until its input ends. */
#include <poll.h>
#include <unistd.h>

#include "control/server.h"
#include "spec/support/bed.h"

static size_t stack_in(void *name, moonpool_frame *frames, size_t room) {
  frames[0] = (moonpool_frame){"/project/train.py", *(const char **)name, 7};
  return 1;
}

CASE("run") {
  const char *function = "load_weights";
  testbed bed = open_bed((mp_fake_options){0}, "default");
  OK(moonpool_set_stack_source(bed.allocator, stack_in, (void *)&function));
  must_alloc(bed.allocator, 0, 100 * MIB, NULL);
  if (getenv("REGION")) {
    OK(moonpool_region_begin(bed.allocator, getenv("REGION")));
    must_alloc(bed.allocator, 0, 60 * MIB, NULL);
    OK(moonpool_region_end(bed.allocator));
  }
  OK(moonpool_free(bed.allocator, must_alloc(bed.allocator, 0, 300 * MIB, NULL)));
  mp_server *server = mp_start_server(bed.allocator);
  EXPECT(server && printf("%d\n", getpid()) > 0 && !fflush(stdout));
  while (!poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, 20)) {
    function = "forward";
    OK(moonpool_free(bed.allocator, must_alloc(bed.allocator, 0, 10 * MIB, NULL)));
    function = "keep_loss";
    must_alloc(bed.allocator, 0, 4096, NULL);
    OK(moonpool_step(bed.allocator));
  }
  EXPECT(mp_stop_server(server));
  close_bed(bed);
}
