/* Reading and changing a stopped thread's registers and memory. */
#include "tools/tracer/tracee.h"

#include <elf.h>
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>

enum { ARGUMENTS = 6, WORD = sizeof(long), RED_ZONE = 128, STACK_ALIGNMENT = 16, NO_CALL = -1 };

typedef struct user_regs_struct registers;

#ifdef __x86_64__
#define RESULT(r) (r).rax
#define STACK(r) (r).rsp
static unsigned long long *argument(registers *r, int at) {
  return (unsigned long long *[]){&r->rdi, &r->rsi, &r->rdx, &r->r10, &r->r8, &r->r9}[at];
}
static void set_call(mp_tracee *tracee, int number) { tracee->now.orig_rax = (unsigned long long)number; }
#else
#define RESULT(r) (r).regs[0]
#define STACK(r) (r).sp
static unsigned long long *argument(registers *r, int at) { return &r->regs[at]; }
static void set_call(mp_tracee *tracee, int number) {
  ptrace(PTRACE_SETREGSET, tracee->thread, NT_ARM_SYSTEM_CALL, &(struct iovec){&number, sizeof number});
}
#endif

static bool transfer(int request, pid_t thread, registers *r) {
  return !ptrace(request, thread, NT_PRSTATUS, &(struct iovec){r, sizeof *r});
}

static bool peek(pid_t thread, uint64_t address, char bytes[WORD]) {
  errno = 0;
  long word = ptrace(PTRACE_PEEKDATA, thread, address, 0);
  memcpy(bytes, &word, WORD);
  return !errno;
}

/* Whole words only, so that none reaches into the next page. */
static bool poke(pid_t thread, uint64_t address, const char *bytes, size_t size) {
  while (size) {
    size_t skipped = address % WORD, count = mp_min(size, WORD - skipped);
    long word;
    if (count < WORD && !peek(thread, address - skipped, (char *)&word)) return false;
    memcpy((char *)&word + skipped, bytes, count);
    if (ptrace(PTRACE_POKEDATA, thread, address - skipped, word)) return false;
    address += count, bytes += count, size -= count;
  }
  return true;
}

bool mp_begin_call(mp_tracee *tracee, pid_t thread) {
  *tracee = (mp_tracee){thread};
  if (!transfer(PTRACE_GETREGSET, thread, &tracee->before)) return false;
  tracee->now = tracee->before;
  tracee->stack = STACK(tracee->before) - RED_ZONE;
  return true;
}

void mp_answer_call(mp_tracee *tracee, long result) {
  tracee->now = tracee->before;
  set_call(tracee, NO_CALL);
  RESULT(tracee->now) = (unsigned long long)result;
  tracee->is_changed = tracee->is_skipped = true;
}

bool mp_commit_call(mp_tracee *tracee) {
  if (tracee->is_changed) transfer(PTRACE_SETREGSET, tracee->thread, &tracee->now);
  return !tracee->is_skipped && (tracee->is_changed || tracee->patch_address);
}

/* Compilers count on a call to leave its arguments' registers alone, and so does the kernel when it restarts one. */
void mp_end_call(const mp_tracee *tracee) {
  registers r, before = tracee->before;
  if (!transfer(PTRACE_GETREGSET, tracee->thread, &r)) return;
  long result = (long)RESULT(r);
  for (int at = 0; at < ARGUMENTS; at++) *argument(&r, at) = *argument(&before, at);
  RESULT(r) = (unsigned long long)(tracee->has_result && result >= 0 ? tracee->result : result);
  transfer(PTRACE_SETREGSET, tracee->thread, &r);
  if (tracee->patch_address && result >= 0)
    poke(tracee->thread, tracee->patch_address, tracee->patch, tracee->patch_size);
}

/* ---- For Lua ---- */

static mp_tracee *current(lua_State *L) { return lua_touserdata(L, lua_upvalueindex(1)); }

static uint64_t check_address(lua_State *L, int at) { return (uint64_t)(int64_t)luaL_checknumber(L, at); }

static unsigned long long *check_argument(lua_State *L, registers *r) {
  lua_Integer at = luaL_checkinteger(L, 1);
  luaL_argcheck(L, at >= 1 && at <= ARGUMENTS, 1, "no such argument");
  return argument(r, (int)at - 1);
}

static int get_int(lua_State *L) {
  lua_pushinteger(L, (int)*check_argument(L, &current(L)->before));
  return 1;
}

static int get_address(lua_State *L) {
  lua_pushnumber(L, (lua_Number)(int64_t)*check_argument(L, &current(L)->before));
  return 1;
}

static int set(lua_State *L) {
  *check_argument(L, &current(L)->now) = check_address(L, 2);
  current(L)->is_changed = true;
  return 0;
}

/* read(address, size): with no size, up to the first zero. */
static int read_bytes(lua_State *L) {
  uint64_t address = check_address(L, 1);
  bool is_string = lua_isnoneornil(L, 2);
  size_t skipped = address % WORD, end = skipped + (is_string ? PATH_MAX : mp_min(check_address(L, 2), PATH_MAX));
  char bytes[PATH_MAX + 2 * WORD];
  for (size_t at = 0; at < end; at += WORD) {
    if (!peek(current(L)->thread, address - skipped + at, bytes + at)) return 0;
    size_t from = mp_max(at, skipped);
    const char *zero = is_string ? memchr(bytes + from, 0, at + WORD - from) : NULL;
    if (zero) end = (size_t)(zero - bytes);
  }
  lua_pushlstring(L, bytes + skipped, end - skipped);
  return 1;
}

static int write_bytes(lua_State *L) {
  size_t size;
  const char *bytes = luaL_checklstring(L, 2, &size);
  lua_pushboolean(L, poke(current(L)->thread, check_address(L, 1), bytes, size));
  return 1;
}

static int push(lua_State *L) {
  size_t size;
  const char *bytes = luaL_checklstring(L, 1, &size);
  mp_tracee *tracee = current(L);
  tracee->stack = (tracee->stack - size - 1) / STACK_ALIGNMENT * STACK_ALIGNMENT;
  if (!poke(tracee->thread, tracee->stack, bytes, size + 1)) return luaL_error(L, "a thread's stack is full");
  lua_pushnumber(L, (lua_Number)tracee->stack);
  return 1;
}

static int patch(lua_State *L) {
  mp_tracee *tracee = current(L);
  const char *bytes = luaL_checklstring(L, 2, &tracee->patch_size);
  luaL_argcheck(L, tracee->patch_size <= sizeof tracee->patch, 2, "too long");
  memcpy(tracee->patch, bytes, tracee->patch_size);
  tracee->patch_address = check_address(L, 1);
  return 0;
}

/* seek(offset, result): the call moves its first argument's offset instead. */
static int seek(lua_State *L) {
  mp_tracee *tracee = current(L);
  set_call(tracee, SYS_lseek);
  *argument(&tracee->now, 1) = check_address(L, 1);
  *argument(&tracee->now, 2) = SEEK_SET;
  tracee->result = luaL_checkinteger(L, 2);
  tracee->is_changed = tracee->has_result = true;
  return 0;
}

void mp_push_tracee(lua_State *L, mp_tracee *tracee) {
  static const luaL_Reg functions[] = {{"int", get_int},     {"address", get_address}, {"set", set},
                                       {"read", read_bytes}, {"write", write_bytes},   {"push", push},
                                       {"patch", patch},     {"seek", seek},           {NULL, NULL}};
  lua_newtable(L);
  lua_pushlightuserdata(L, tracee);
  luaL_setfuncs(L, functions, 1);
}
