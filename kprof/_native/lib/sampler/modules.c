/* The table of the machine code in this process: libraries, the executable and compiled objects.
 * Entries are only ever appended, so that signal handlers can search it without a lock. */
#include "sampling.h"
#if KP_HAS_SAMPLER

#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_MODULES = 1 << 16 };

_Atomic uint32_t kp_modules_version = 1;
static kp_module *modules[MAX_MODULES];
static _Atomic uint32_t module_count;

kp_module *kp_module_at(uint32_t number) { return modules[number - 1]; }

uint32_t kp_module_number(uintptr_t address) {
    for (uint32_t number = module_count; number; number--) {
        const kp_module *module = kp_module_at(number);
        if (address >= module->start && address < module->end && module->loaded) return number;
    }
    return 0;
}

/* Adds a module to the table, which then owns it. If the table is full, frees it instead. */
static bool append(kp_module *module) {
    pthread_mutex_lock(&kp_lock);
    bool has_room = module_count < MAX_MODULES;
    if (has_room) {
        modules[module_count] = module;
        module_count++;
    }
    pthread_mutex_unlock(&kp_lock);
    if (!has_room) {
        free(module->path);
        free(module);
    }
    return has_room;
}

bool kprof_sampler_add_object(kp_text object, uintptr_t address, size_t size,
                              const kp_unwind_entry *entries, size_t entry_count) {
    size_t entries_size = entry_count * sizeof *entries;
    kp_module *module = malloc(sizeof *module + entries_size + object.size);
    if (!module) return false;
    *module = (kp_module){.start = address, .end = address + size, .base = address, .loaded = true};
    module->entries = memcpy(module + 1, entries, entries_size);
    module->entry_count = entry_count;
    module->object.bytes = memcpy(module->entries + entry_count, object.bytes, object.size);
    module->object.size = object.size;
    return append(module);
}

/* Copies the GNU build id from a segment of notes, if it is there. */
static void read_build_id(const char *notes, size_t size, kp_module *module) {
    for (size_t offset = 0; offset + sizeof(Elf64_Nhdr) <= size;) {
        const Elf64_Nhdr *note = (const Elf64_Nhdr *)(notes + offset);
        const char *name = (const char *)(note + 1);
        const uint8_t *id = (const uint8_t *)name + (note->n_namesz + 3ul) / 4 * 4;
        offset = (size_t)((const char *)id - notes) + (note->n_descsz + 3ul) / 4 * 4;
        if (offset > size || note->n_type != NT_GNU_BUILD_ID) continue;
        if (note->n_namesz != sizeof "GNU" || strcmp(name, "GNU") != 0) continue;
        for (size_t i = 0; i < note->n_descsz && 2 * i + 2 < sizeof module->build_id; i++)
            snprintf(module->build_id + 2 * i, 3, "%02x", id[i]);
    }
}

static void read_segments(const struct dl_phdr_info *library, kp_module *module) {
    for (unsigned i = 0; i < library->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &library->dlpi_phdr[i];
        uintptr_t address = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD && segment->p_flags & PF_X) {
            if (!module->start) module->start = address;
            module->end = address + segment->p_memsz;
        } else if (segment->p_type == PT_GNU_EH_FRAME) {
            module->eh_frame_header = address;
        } else if (segment->p_type == PT_NOTE) {
            read_build_id((const char *)address, segment->p_memsz, module);
        }
    }
}

/* Returns the table's entry for the same library at the same address, even an unloaded one. */
static kp_module *known_library(const kp_module *wanted) {
    for (uint32_t number = module_count; number; number--) {
        kp_module *module = kp_module_at(number);
        if (module->path && module->start == wanted->start && module->end == wanted->end &&
            module->name_hash == wanted->name_hash &&
            strcmp(module->build_id, wanted->build_id) == 0)
            return module;
    }
    return NULL;
}

static int list_library(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    kp_module found = {.base = library->dlpi_addr, .loaded = true, .listed = true};
    KP_BEGIN_LOADER_READS();
    found.name_hash = kp_hash_text(library->dlpi_name, strlen(library->dlpi_name));
    read_segments(library, &found);
    KP_END_LOADER_READS();
    kp_module *module = known_library(&found);
    if (module) {
        module->listed = module->loaded = true;
        return 0;
    }
    KP_BEGIN_LOADER_READS();
    found.path = realpath(*library->dlpi_name ? library->dlpi_name : "/proc/self/exe", NULL);
    if (!found.path) found.path = strdup(library->dlpi_name); /* the vDSO, or a deleted file */
    KP_END_LOADER_READS();
    module = found.path ? malloc(sizeof *module) : NULL;
    if (module) append(memcpy(module, &found, sizeof found));
    else free(found.path);
    return 0;
}

static int count_loads_and_unloads(struct dl_phdr_info *library, size_t size, void *count) {
    (void)size;
    *(unsigned long long *)count = library->dlpi_adds + library->dlpi_subs;
    return 1; /* the first library has the counts for all */
}

void kp_modules_refresh(void) {
    static unsigned long long known_changes;
    unsigned long long changes = 0;
    dl_iterate_phdr(count_loads_and_unloads, &changes);
    if (changes == known_changes) return;
    known_changes = changes;

    for (uint32_t number = module_count; number; number--) kp_module_at(number)->listed = false;
    dl_iterate_phdr(list_library, NULL);
    for (uint32_t number = module_count; number; number--) {
        kp_module *module = kp_module_at(number);
        if (module->path && module->loaded && !module->listed) {
            module->loaded = false;
            kp_modules_version++;
        }
    }
}

#endif
