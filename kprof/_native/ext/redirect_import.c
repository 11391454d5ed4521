/* Redirecting one shared library's calls to a function that it imports, by patching its global
 * offset table. Other libraries' calls to that function are not affected. */
#include "engine.h"

#if defined(__linux__) && defined(__LP64__)
#include <link.h>
#include <sys/mman.h>

/* A loaded ELF library. */
typedef struct {
    uintptr_t inside; /* an address in the library, by which it is found */
    uintptr_t base;   /* its load address */
    const Elf64_Phdr *segments;
    size_t segment_count;
} elf_library;

/* A dl_iterate_phdr callback. If this library contains the address, it fills in `data` and
 * stops. */
static int find_library(struct dl_phdr_info *info, size_t Py_UNUSED(size), void *data) {
    elf_library *library = data;
    for (size_t i = 0; i < info->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &info->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD &&
            library->inside - info->dlpi_addr - segment->p_vaddr < segment->p_memsz) {
            library->base = info->dlpi_addr;
            library->segments = info->dlpi_phdr;
            library->segment_count = info->dlpi_phnum;
            return 1;
        }
    }
    return 0;
}

static const Elf64_Phdr *segment_of(const elf_library *library, uint32_t type) {
    for (size_t i = 0; i < library->segment_count; i++)
        if (library->segments[i].p_type == type) return &library->segments[i];
    return NULL;
}

/* Returns the value of an entry in the library's dynamic section, or 0 if it has none. */
static uintptr_t dynamic_value(const elf_library *library, int64_t tag) {
    const Elf64_Phdr *segment = segment_of(library, PT_DYNAMIC);
    const Elf64_Dyn *entry = segment ? (void *)(library->base + segment->p_vaddr) : NULL;
    while (entry && entry->d_tag != DT_NULL && entry->d_tag != tag) entry++;
    return entry && entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* Returns the address of a table that the dynamic section points to. glibc turns these offsets into
 * addresses when it loads a library, and musl does not. */
static const void *dynamic_table(const elf_library *library, int64_t tag) {
    uintptr_t value = dynamic_value(library, tag);
    return (void *)(value && value < library->base ? value + library->base : value);
}

/* Writes a function's address to the table entry at `slot`. If the loader has made that page
 * read-only (RELRO), it is made writable for the moment. Returns false if it cannot be. */
static bool patch_entry(const elf_library *library, uintptr_t slot, uintptr_t function) {
    const Elf64_Phdr *relro = segment_of(library, PT_GNU_RELRO);
    uintptr_t page_size = (uintptr_t)sysconf(_SC_PAGESIZE);
    uintptr_t page = slot & -page_size;
    uintptr_t start = relro ? library->base + relro->p_vaddr : 0;
    bool read_only =
        relro && page >= (start & -page_size) && page < ((start + relro->p_memsz) & -page_size);
    if (read_only && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE)) return false;
    __atomic_store_n((uintptr_t *)slot, function, __ATOMIC_RELEASE);
    if (read_only) mprotect((void *)page, page_size, PROT_READ);
    return true;
}

bool redirect_import(const void *inside, const char *name, uintptr_t function) {
    /* The tags of the two relocation tables, and of their sizes. */
    static const int64_t tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    elf_library library = {.inside = (uintptr_t)inside};
    int found;
    /* Release the GIL: another thread may hold the loader's lock while it waits for the GIL, as
     * happens when threadpoolctl lists the libraries. */
    Py_BEGIN_ALLOW_THREADS
    KP_BEGIN_LOADER_READS();
    found = dl_iterate_phdr(find_library, &library);
    KP_END_LOADER_READS();
    Py_END_ALLOW_THREADS
    if (!found || dynamic_value(&library, DT_PLTREL) == DT_REL) return false;
    const Elf64_Sym *symbols = dynamic_table(&library, DT_SYMTAB);
    const char *names = dynamic_table(&library, DT_STRTAB);
    bool patched = false;
    for (size_t i = 0; symbols && names && i < Py_ARRAY_LENGTH(tables); i++) {
        const Elf64_Rela *entry = dynamic_table(&library, tables[i][0]);
        size_t remaining = entry ? dynamic_value(&library, tables[i][1]) / sizeof *entry : 0;
        for (; remaining; remaining--, entry++) {
            const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(entry->r_info)];
            if (symbol != symbols && symbol->st_shndx == SHN_UNDEF && !entry->r_addend &&
                strcmp(names + symbol->st_name, name) == 0)
                patched |= patch_entry(&library, library.base + entry->r_offset, function);
        }
    }
    return patched;
}
#else
bool redirect_import(const void *Py_UNUSED(inside), const char *Py_UNUSED(name),
                     uintptr_t Py_UNUSED(function)) {
    return false;
}
#endif
