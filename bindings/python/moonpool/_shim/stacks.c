/* Python stacks without the GIL.
 *
 * PyTorch lets go of the GIL before it allocates, and taking it back beside a busy thread costs a whole switch
 * interval, or a deadlock if that thread waits for a lock of the caller's. There is no need: only a thread itself
 * changes its chain of frames, those frames keep their code alive, and the parts of a code object that are read here
 * never change. No reference is taken and no Python object is made.
 *
 * The only call into Python is PyGILState_GetThisThreadState. Any other may need an attached thread, and a patch
 * release can change that: PyCode_Addr2Line takes a lock in the free-threaded 3.14.2 to 3.14.4. */
#define Py_BUILD_CORE_MODULE
#include "stacks.h"

#include <Python.h>
#include <frameobject.h>
#include <pthread.h>
#include <search.h>
#include <stdbool.h>

#if PY_VERSION_HEX < 0x030A0000 || PY_VERSION_HEX >= 0x03100000
#error "only the frames of CPython 3.10 to 3.15 are known to be safe to read without the GIL"
#elif PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#endif

/* ---- What differs between versions ---- */

#if PY_VERSION_HEX >= 0x030D0000
#define INNERMOST(thread) ((thread)->current_frame)
#define CODE(f) _PyFrame_GetCode(f)
#elif PY_VERSION_HEX >= 0x030B0000
#define INNERMOST(thread) ((thread)->cframe->current_frame)
#define CODE(f) ((f)->f_code)
#else
#define INNERMOST(thread) ((thread)->frame)
#define CODE(f) ((f)->f_code)
#endif

#if PY_VERSION_HEX >= 0x030B0000
typedef _PyInterpreterFrame frame;
#define CALLER(f) ((f)->previous)
#else
typedef PyFrameObject frame;
#define CALLER(f) ((f)->f_back)
#endif

/* find_instruction gives the index of the frame's instruction, or false for a frame that Python does not show. */
#if PY_VERSION_HEX >= 0x030E0000 && defined(Py_GIL_DISABLED)
/* Each thread runs its own copy of the bytecode. Another thread may replace the table of copies with a longer one, and
 * free the old without waiting for a detached thread, so an entry counts only if its table is still the current one. */
static uintptr_t bytecode_of(const frame *f, PyCodeObject *code) {
  if (!f->tlbc_index) return (uintptr_t)_PyCode_CODE(code);
  for (;;) {
    _PyCodeArray *table = __atomic_load_n(&code->co_tlbc, __ATOMIC_ACQUIRE);
    char *copy = __atomic_load_n(&table->entries[f->tlbc_index], __ATOMIC_ACQUIRE);
    if (table == __atomic_load_n(&code->co_tlbc, __ATOMIC_ACQUIRE)) return (uintptr_t)copy;
  }
}

static bool find_instruction(frame *f, int *index) {
  if (f->owner >= FRAME_OWNED_BY_INTERPRETER) return false;
  PyCodeObject *code = CODE(f);
  size_t units = ((uintptr_t)f->instr_ptr - bytecode_of(f, code)) / sizeof(_Py_CODEUNIT);
  *index = (int)units;
  return units < (size_t)Py_SIZE(code) && (f->owner == FRAME_OWNED_BY_GENERATOR || *index >= code->_co_firsttraceable);
}
#elif PY_VERSION_HEX >= 0x030B0000
static bool find_instruction(frame *f, int *index) {
  if (_PyFrame_IsIncomplete(f)) return false;
  *index = _PyInterpreterFrame_LASTI(f);
  return true;
}
#else
static bool find_instruction(frame *f, int *index) {
  *index = f->f_lasti;
  return true;
}
#endif

/* ---- Line tables. Their form is that of .pyc files, so no patch release changes it. ---- */

typedef struct {
  const unsigned char *at, *end;
} cursor;

/* A run of instructions on one line. */
typedef struct {
  int bytes, line_change;
  bool has_line;
} span;

#if PY_VERSION_HEX >= 0x030B0000
enum { STARTS_ENTRY = 0x80, ONE_LINE = 10, NO_COLUMNS = 13, LONG_FORM = 14, NO_LOCATION = 15 };

/* Six bits to a byte, lowest first, and bit 6 says that more follow. The lowest bit of all is the sign. */
static int read_signed(cursor *c) {
  unsigned value = 0, byte = 0x40;
  for (int shift = 0; byte & 0x40 && shift < 32 && c->at < c->end; shift += 6) {
    byte = *c->at++;
    value |= (byte & 0x3F) << shift;
  }
  return value & 1 ? -(int)(value >> 1) : (int)(value >> 1);
}

static span read_span(cursor *c) {
  int first = *c->at++, form = first >> 3 & 15, change = 0;
  if (form == NO_COLUMNS || form == LONG_FORM) change = read_signed(c);
  if (form >= ONE_LINE && form < NO_COLUMNS) change = form - ONE_LINE;
  while (c->at < c->end && !(*c->at & STARTS_ENTRY)) c->at++; /* the columns */
  return (span){2 * ((first & 7) + 1), change, form != NO_LOCATION};
}
#else
static span read_span(cursor *c) {
  int bytes = *c->at++, change = c->at < c->end ? (int8_t)*c->at++ : 0;
  return (span){bytes, change == INT8_MIN ? 0 : change, change != INT8_MIN};
}
#endif

/* Gives 0 for an instruction that has no line. */
static int line_of(const PyCodeObject *code, int index) {
  const unsigned char *table = (unsigned char *)PyBytes_AS_STRING(code->co_linetable);
  cursor c = {table, table + PyBytes_GET_SIZE(code->co_linetable)};
  int64_t line = code->co_firstlineno, bytes_before = 2 * (int64_t)index;
  if (index < 0) return (int)line;
  while (c.at < c.end) {
    span next = read_span(&c);
    line += next.line_change;
    bytes_before -= next.bytes;
    if (bytes_before < 0) return next.has_line && line > 0 ? (int)line : 0;
  }
  return 0;
}

/* ---- Names, copied once and kept for good ---- */

typedef struct {
  size_t size;
  int kind;
  const void *characters; /* as Python stores them */
  const char *utf8;
} name;

static name view_of(PyObject *text) {
  int kind = PyUnicode_KIND(text);
  return (name){(size_t)PyUnicode_GET_LENGTH(text) * kind, kind, PyUnicode_DATA(text), NULL};
}

static int compare_names(const void *left, const void *right) {
  const name *a = left, *b = right;
  if (a->size != b->size) return a->size < b->size ? -1 : 1;
  return a->kind != b->kind ? a->kind - b->kind : memcmp(a->characters, b->characters, a->size);
}

static char *encode(char *out, Py_UCS4 point) {
  if (point >= 0xD800 && point < 0xE000) point = '?'; /* a byte of a path that was not text, as the census has it */
  int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  *out++ = (char)((more ? 0xFF80 >> more : 0) | point >> 6 * more);
  while (more--) *out++ = (char)(0x80 | (point >> 6 * more & 0x3F));
  return out;
}

static name *intern(PyObject *text) {
  static void *names;
  name view = view_of(text), **found = tfind(&view, &names, compare_names);
  if (found) return *found;
  name *copy = malloc(sizeof *copy + 3 * view.size + 1); /* UTF-8 is at most twice as long. */
  if (!copy) return NULL;
  char *out = (char *)(copy + 1) + view.size;
  *copy = (name){view.size, view.kind, memcpy(copy + 1, view.characters, view.size), out};
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); i++) out = encode(out, PyUnicode_READ_CHAR(text, i));
  *out = 0;
  if (tsearch(copy, &names, compare_names)) return copy;
  free(copy);
  return NULL;
}

static bool is_named(PyObject *text, const name *known) {
  name view = view_of(text);
  return !compare_names(&view, known);
}

/* ---- Places in the code ---- */

enum { SITE_BITS = 13 };

typedef struct {
  const PyCodeObject *code;
  const PyObject *lines;
  int index, first_line, line;
  const name *filename, *function;
} site;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static site sites[1 << SITE_BITS];
static bool stopped;

/* Finding a line takes a search, so it is remembered. Code can be freed and its address used again, so a hit is
 * checked. */
static const site *site_of(PyCodeObject *code, int index) {
  site *s = &sites[((uintptr_t)code + (uint64_t)index * 0x10001) * 0x9E3779B97F4A7C15ULL >> (64 - SITE_BITS)];
  if (s->code == code && s->index == index && s->lines == code->co_linetable && s->first_line == code->co_firstlineno &&
      is_named(code->co_filename, s->filename) && is_named(code->co_name, s->function)) {
    return s;
  }
  const name *filename = intern(code->co_filename), *function = intern(code->co_name);
  if (!filename || !function) return NULL;
  *s = (site){code, code->co_linetable, index, code->co_firstlineno, line_of(code, index), filename, function};
  return s;
}

size_t mp_python_stack(void *unused, moonpool_frame *frames, size_t room) {
  size_t depth = 0;
  pthread_mutex_lock(&mutex);
  PyThreadState *thread = stopped ? NULL : PyGILState_GetThisThreadState();
  for (frame *f = thread ? INNERMOST(thread) : NULL; f && depth < room; f = CALLER(f)) {
    int index;
    const site *s = find_instruction(f, &index) ? site_of(CODE(f), index) : NULL;
    if (s) frames[depth++] = (moonpool_frame){s->filename->utf8, s->function->utf8, s->line};
  }
  pthread_mutex_unlock(&mutex);
  return depth;
}

void moonpool_torch_rename_file(void *filename, void *shown) {
  pthread_mutex_lock(&mutex);
  name *old = intern(filename);
  const name *new = intern(shown);
  if (old && new) old->utf8 = new->utf8;
  pthread_mutex_unlock(&mutex);
}

void moonpool_torch_stop_stacks(void) {
  pthread_mutex_lock(&mutex);
  stopped = true;
  pthread_mutex_unlock(&mutex);
}

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, unlock); }
