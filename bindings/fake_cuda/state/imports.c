/* Points the loaded libraries' imports of unimplemented CUDA functions at stubs.
 *
 * Left alone, such a call would reach the real cuBLAS or cuFFT with a fake handle, and crash. Reading each library's
 * relocations finds every name in use, for any version of any library, with no header and no list.
 *
 * A job may also open the runtime or NCCL and look a function up there, as vLLM does with ctypes. Preloading does not
 * reach that, so the symbols of those two are pointed at the fake's. */
#include <dlfcn.h>
#include <link.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bindings/fake_cuda/state/unimplemented.h"
#include "support/array.h"

typedef struct {
  ElfW(Addr) base;
  const ElfW(Phdr) * headers;
  size_t header_count;
  bool is_replaced; /* The fake stands in for all of it. */
} object;

typedef MP_ARRAY(object) objects;

typedef struct {
  uintptr_t base, relro_begin, relro_end; /* The loader has made these pages read-only. */
  const ElfW(Sym) * symbols;
  const char *names;
} image;

static uintptr_t page_of(uintptr_t address) { return address & -(uintptr_t)getpagesize(); }

static void redirect(const image *in, uintptr_t slot, void *function) {
  if (*(void **)slot == function) return;
  bool read_only = slot >= in->relro_begin && slot < in->relro_end;
  if (read_only && mprotect((void *)page_of(slot), 1, PROT_READ | PROT_WRITE)) return;
  *(void **)slot = function;
  /* The page stays writable: protecting it again could trip another thread that is doing the same. */
}

static void patch_table(const image *in, const ElfW(Rela) * table, size_t size) {
  for (size_t i = 0; table && i < size / sizeof *table; i++) {
    size_t index = ELF64_R_SYM(table[i].r_info);
    const ElfW(Sym) *symbol = &in->symbols[index];
    if (!index || symbol->st_shndx != SHN_UNDEF || ELF64_ST_TYPE(symbol->st_info) == STT_OBJECT) continue;
    const char *name = in->names + symbol->st_name;
    if (!is_cuda_call(name) || implementation_of(name)) continue;
    void *function = stub_for(name);
    if (function) redirect(in, in->base + table[i].r_offset, function);
  }
}

/* A symbol's value is an offset from its library's base, and may wrap around. */
static void replace_symbol(const image *in, ElfW(Sym) * symbol) {
  const char *name = in->names + symbol->st_name;
  if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC || !symbol->st_value) return;
  void *function = implementation_of(name);
  if (!function && is_cuda_call(name)) function = stub_for(name);
  if (!function || in->base + symbol->st_value == (uintptr_t)function) return;
  int rights = PROT_READ | PROT_WRITE | PROT_EXEC; /* The table may share a page with code. */
  if (!mprotect((void *)page_of((uintptr_t)&symbol->st_value), 1, rights))
    symbol->st_value = (uintptr_t)function - in->base;
}

/* The GNU hash table has a header, a filter, the first symbol of each bucket, and a word for each symbol, which is odd
 * at a bucket's end. */
static void replace_symbols(const image *in, const uint32_t *hashes) {
  uint32_t bucket_count = hashes[0], first = hashes[1];
  const uint32_t *buckets = hashes + 4 + hashes[2] * (sizeof(ElfW(Addr)) / sizeof *hashes);
  const uint32_t *words = buckets + bucket_count;
  for (uint32_t bucket = 0; bucket < bucket_count; bucket++) {
    for (uint32_t at = buckets[bucket]; at; at = words[at - first] & 1 ? 0 : at + 1)
      replace_symbol(in, (ElfW(Sym) *)&in->symbols[at]);
  }
}

/* The loader adds the base to these entries in most objects, but not in all. */
static const void *address_in(const image *in, uintptr_t entry) {
  return (const void *)(entry && entry < in->base ? in->base + entry : entry);
}

static void patch_object(const object *loaded) {
  image in = {.base = loaded->base};
  uintptr_t entries[DT_NUM] = {0}, hashes = 0;
  for (const ElfW(Phdr) *header = loaded->headers; header < loaded->headers + loaded->header_count; header++) {
    uintptr_t begin = in.base + header->p_vaddr;
    if (header->p_type == PT_GNU_RELRO) {
      in.relro_begin = page_of(begin);
      in.relro_end = page_of(begin + header->p_memsz);
    }
    for (const ElfW(Dyn) *entry = (void *)begin; header->p_type == PT_DYNAMIC && entry->d_tag != DT_NULL; entry++) {
      if (entry->d_tag > 0 && entry->d_tag < DT_NUM) entries[entry->d_tag] = entry->d_un.d_val;
      if (entry->d_tag == DT_GNU_HASH) hashes = entry->d_un.d_ptr;
    }
  }
  in.symbols = address_in(&in, entries[DT_SYMTAB]);
  in.names = address_in(&in, entries[DT_STRTAB]);
  if (!in.symbols || !in.names) return;
  patch_table(&in, address_in(&in, entries[DT_RELA]), entries[DT_RELASZ]);
  if (entries[DT_PLTREL] == DT_RELA) patch_table(&in, address_in(&in, entries[DT_JMPREL]), entries[DT_PLTRELSZ]);
  if (loaded->is_replaced && hashes) replace_symbols(&in, address_in(&in, hashes));
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads) {
  *(unsigned long long *)loads = info->dlpi_adds;
  return 1;
}

/* The parts of the real cuDNN call each other when the fake asks them for workspaces. */
static int list_object(struct dl_phdr_info *info, size_t size, void *data) {
  objects *list = data;
  if (strstr(info->dlpi_name, "/libcudnn_")) return 0;
  if (!MP_MAKE_ROOM(list, 1)) return 1;
  bool is_replaced = strstr(info->dlpi_name, "/libcudart.so") || strstr(info->dlpi_name, "/libnccl.so");
  list->items[list->count++] = (object){info->dlpi_addr, info->dlpi_phdr, info->dlpi_phnum, is_replaced};
  return 0;
}

void patch_unimplemented_imports(void) {
  static atomic_ullong loads_seen;
  unsigned long long loads = 0;
  dl_iterate_phdr(count_loads, &loads);
  if (atomic_exchange(&loads_seen, loads) == loads) return;
  /* The list is copied, since dlsym under the lock of dl_iterate_phdr could deadlock with a dlopen. */
  objects list = {0};
  dl_iterate_phdr(list_object, &list);
  /* A lookup waits for any dlopen that is under way, so all that is listed has been relocated afterwards. */
  implementation_of("cuInit");
  for (size_t i = 0; i < list.count; i++) patch_object(&list.items[i]);
  free(list.items);
}
