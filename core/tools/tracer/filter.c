/* Which system calls are traced, which are refused, and the filter that says so. */
#include "tools/tracer/filter.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef __x86_64__
#define ARCHITECTURE AUDIT_ARCH_X86_64
#else
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#endif

/* Calls from 424 on have one number on every architecture, and old headers lack their names. */
enum { IO_URING_SETUP = 425, OPEN_TREE = 428, MOVE_MOUNT = 429, OPENAT2 = 437, FACCESSAT2 = 439, FIRST_UNKNOWN = 451 };

#define CALL(name) \
  { SYS_##name, #name }

/* lua/moonpool/overlay/calls.lua has a handler for each. */
/* clang-format off */
static const struct {
  unsigned number;
  const char *name;
} traced[] = {
    CALL(openat), CALL(newfstatat), CALL(statx), CALL(statfs), CALL(faccessat), {FACCESSAT2, "faccessat2"},
    CALL(readlinkat), CALL(getdents64), CALL(chdir), CALL(getcwd), CALL(execve), CALL(execveat),
    CALL(inotify_add_watch), CALL(bind), CALL(connect), CALL(mkdirat), CALL(mknodat), CALL(symlinkat), CALL(linkat),
    CALL(unlinkat), CALL(renameat), CALL(renameat2), CALL(truncate), CALL(fchmod), CALL(fchmodat), CALL(fchown),
    CALL(fchownat), CALL(utimensat), CALL(getxattr), CALL(lgetxattr), CALL(listxattr), CALL(llistxattr),
    CALL(setxattr), CALL(lsetxattr), CALL(fsetxattr), CALL(removexattr), CALL(lremovexattr), CALL(fremovexattr),
#ifdef __x86_64__
    CALL(open), CALL(creat), CALL(stat), CALL(lstat), CALL(access), CALL(readlink), CALL(mkdir), CALL(mknod),
    CALL(symlink), CALL(link), CALL(unlink), CALL(rmdir), CALL(rename), CALL(chmod), CALL(chown), CALL(lchown),
    CALL(utime), CALL(utimes), CALL(futimesat),
#endif
};
/* clang-format on */

/* These reach files unseen. Programs know that a kernel may lack them, and use the older calls. */
static const unsigned absent[] = {IO_URING_SETUP, OPENAT2};
/* These give a path another meaning in the job than in its tracer, or need none. */
static const unsigned forbidden[] = {SYS_mount, SYS_umount2, SYS_pivot_root, SYS_chroot,           SYS_setns,
                                     OPEN_TREE, MOVE_MOUNT,  SYS_acct,       SYS_open_by_handle_at};
/* FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR, which change a file that is open only for reading. */
static const unsigned forbidden_ioctls[] = {_IOW('f', 2, long), _IOW('X', 32, char[28])};

typedef struct {
  struct sock_filter steps[256];
  unsigned short count;
} program;

static void add(program *p, unsigned short code, unsigned value, unsigned char if_false) {
  p->steps[p->count++] = (struct sock_filter){code, 0, if_false, value};
}

static void load(program *p, size_t offset) { add(p, BPF_LD | BPF_W | BPF_ABS, (unsigned)offset, 0); }

static void answer_if(program *p, unsigned short test, unsigned value, unsigned action) {
  add(p, BPF_JMP | BPF_K | test, value, 1);
  add(p, BPF_RET | BPF_K, action, 0);
}

static void answer_if_argument(program *p, unsigned call, size_t at, unsigned short test, unsigned value,
                               unsigned action) {
  add(p, BPF_JMP | BPF_K | BPF_JEQ, call, 4);
  load(p, offsetof(struct seccomp_data, args) + at * sizeof(uint64_t));
  answer_if(p, test, value, action);
  load(p, offsetof(struct seccomp_data, nr));
}

bool mp_install_filter(void) {
  program p = {0};
  load(&p, offsetof(struct seccomp_data, arch));
  p.steps[p.count++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_K | BPF_JEQ, ARCHITECTURE, 1, 0);
  add(&p, BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS, 0);
  load(&p, offsetof(struct seccomp_data, nr));
  answer_if(&p, BPF_JGE, FIRST_UNKNOWN, SECCOMP_RET_ERRNO | ENOSYS);
  for (size_t i = 0; i < MP_COUNT(absent); i++) answer_if(&p, BPF_JEQ, absent[i], SECCOMP_RET_ERRNO | ENOSYS);
  for (size_t i = 0; i < MP_COUNT(forbidden); i++) answer_if(&p, BPF_JEQ, forbidden[i], SECCOMP_RET_ERRNO | EPERM);
  for (size_t i = 0; i < MP_COUNT(forbidden_ioctls); i++)
    answer_if_argument(&p, SYS_ioctl, 1, BPF_JEQ, forbidden_ioctls[i], SECCOMP_RET_ERRNO | EPERM);
  /* This is how the C library makes an fstat. */
  answer_if_argument(&p, SYS_newfstatat, 3, BPF_JSET, AT_EMPTY_PATH, SECCOMP_RET_ALLOW);
  /* The tracer could not read the paths of a process that had made itself private. */
  answer_if_argument(&p, SYS_prctl, 0, BPF_JEQ, PR_SET_DUMPABLE, SECCOMP_RET_ERRNO | 0);
  for (unsigned i = 0; i < MP_COUNT(traced); i++) answer_if(&p, BPF_JEQ, traced[i].number, SECCOMP_RET_TRACE | i);
  add(&p, BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0);
  return !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
         !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){p.count, p.steps});
}

const char *mp_filtered_call(unsigned long number) { return number < MP_COUNT(traced) ? traced[number].name : ""; }
