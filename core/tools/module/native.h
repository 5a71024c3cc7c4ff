/* The Lua module moonpool.native: what the command line and specs need from C. It is no public interface;
 * lua/moonpool/native.lua describes it. */
#pragma once

#include <lauxlib.h>
#include <pthread.h>

#include "moonpool.h"
#include "tools/fake/fake_neighbour.h"

__attribute__((visibility("default"))) int luaopen_moonpool_native(lua_State *L);

/* An allocator on a fake GPU of its own, for one thread. */
typedef struct {
  mp_fake *fake;
  moonpool *allocator; /* NULL once closed */
  mp_fake_neighbour neighbour;
  int devices, region_depth;
  bool has_regions;
  lua_State *caller; /* while a call that may reach the reclaim function runs */
  bool reclaim_failed;
  pthread_mutex_t log_lock; /* The writer logs too. */
  char *log;
  size_t log_size;
  int lost_lines;
} mp_machine;

#define MP_MACHINE_TYPE "moonpool.machine"

mp_machine *mp_check_machine(lua_State *L);
int mp_check_device(lua_State *L, int at);
uint64_t mp_check_whole(lua_State *L, int at);

/* Pushes true, or nil, the message and the error's name. */
int mp_push_status(lua_State *L, int status);

int mp_push_program_path(lua_State *L);
int mp_push_environment(lua_State *L);
int mp_exec(lua_State *L);
/* Sets the variables in the table at `at`. False, with errno, if it cannot. */
bool mp_set_variables(lua_State *L, int at);
int mp_make_folder(lua_State *L);
int mp_can_write_in(lua_State *L);
int mp_start_job(lua_State *L);
int mp_signal_process(lua_State *L);
int mp_push_received_bytes(lua_State *L);

/* Ends the program if any output has been lost. */
void mp_flush_output(void);
int mp_lua_flush(lua_State *L);
int mp_lua_write(lua_State *L);
int mp_push_terminal_width(lua_State *L);

int mp_read_file(lua_State *L);
int mp_read_bytes(lua_State *L);

int mp_lua_find_jobs(lua_State *L);
int mp_lua_socket_folder(lua_State *L);
int mp_lua_ask_job(lua_State *L);

/* From then on Ctrl-C ends a read or a sleep, and not the program. */
void mp_catch_interrupts(void);
int mp_interruptible(lua_State *L);
int mp_sleep(lua_State *L);
int mp_open_editor(lua_State *L);
int mp_read_line(lua_State *L);

int mp_new_machine(lua_State *L);
extern const luaL_Reg mp_allocator_methods[], mp_inspection_methods[], mp_fake_methods[];
