/* Redirecting one shared object's calls of a function that it imports, and nobody else's. */
#include "engine.h"

#if defined(__linux__) && defined(__LP64__)
#include <link.h>
#include <sys/mman.h>

typedef struct {
    uintptr_t inside, base;
    const Elf64_Phdr *segments;
    size_t count;
} object;

static int holds_address(struct dl_phdr_info *info, size_t Py_UNUSED(size), void *data) {
    object *found = data;
    for (size_t i = 0; i < info->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &info->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD &&
            found->inside - info->dlpi_addr - segment->p_vaddr < segment->p_memsz) {
            *found = (object){found->inside, info->dlpi_addr, info->dlpi_phdr, info->dlpi_phnum};
            return 1;
        }
    }
    return 0;
}

static const Elf64_Phdr *segment_of(const object *library, uint32_t type) {
    for (size_t i = 0; i < library->count; i++)
        if (library->segments[i].p_type == type) return &library->segments[i];
    return NULL;
}

static uintptr_t dynamic_value(const object *library, int64_t tag) {
    const Elf64_Phdr *segment = segment_of(library, PT_DYNAMIC);
    const Elf64_Dyn *entry = segment ? (void *)(library->base + segment->p_vaddr) : NULL;
    while (entry && entry->d_tag != DT_NULL && entry->d_tag != tag) entry++;
    return entry && entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* glibc turns these offsets into addresses as it loads an object, and musl does not. */
static const void *dynamic_table(const object *library, int64_t tag) {
    uintptr_t value = dynamic_value(library, tag);
    return (void *)(value && value < library->base ? value + library->base : value);
}

static bool store(const object *library, uintptr_t slot, uintptr_t function) {
    const Elf64_Phdr *sealed = segment_of(library, PT_GNU_RELRO);
    uintptr_t size = (uintptr_t)sysconf(_SC_PAGESIZE), page = slot & -size;
    uintptr_t start = sealed ? library->base + sealed->p_vaddr : 0;
    bool read_only = sealed && page >= (start & -size) && page < ((start + sealed->p_memsz) & -size);
    if (read_only && mprotect((void *)page, size, PROT_READ | PROT_WRITE)) return false;
    __atomic_store_n((uintptr_t *)slot, function, __ATOMIC_RELEASE);
    if (read_only) mprotect((void *)page, size, PROT_READ);
    return true;
}

bool redirect_import(const void *inside, const char *name, uintptr_t function) {
    static const int64_t tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    object library = {.inside = (uintptr_t)inside};
    int found;
    /* Another thread may hold the loader's lock and want the GIL, as threadpoolctl's walk does. */
    Py_BEGIN_ALLOW_THREADS
    found = dl_iterate_phdr(holds_address, &library);
    Py_END_ALLOW_THREADS
    if (!found || dynamic_value(&library, DT_PLTREL) == DT_REL) return false;
    const Elf64_Sym *symbols = dynamic_table(&library, DT_SYMTAB);
    const char *names = dynamic_table(&library, DT_STRTAB);
    bool any = false;
    for (size_t i = 0; symbols && names && i < Py_ARRAY_LENGTH(tables); i++) {
        const Elf64_Rela *entry = dynamic_table(&library, tables[i][0]);
        size_t left = entry ? dynamic_value(&library, tables[i][1]) / sizeof *entry : 0;
        for (; left; left--, entry++) {
            const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(entry->r_info)];
            if (symbol != symbols && symbol->st_shndx == SHN_UNDEF && !entry->r_addend &&
                strcmp(names + symbol->st_name, name) == 0)
                any |= store(&library, library.base + entry->r_offset, function);
        }
    }
    return any;
}
#else
bool redirect_import(const void *Py_UNUSED(inside), const char *Py_UNUSED(name),
                     uintptr_t Py_UNUSED(function)) {
    return false;
}
#endif
