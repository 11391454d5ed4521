/* Choosing the names that a sink records. kprof/tracefile/selection.py defines the rules, and a
 * test holds the two equal. */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pause.h"
#include "selection.h"

enum { LABEL_IDS = sizeof kp_excluding_sinks };

/* Patterns, one on each line. */
typedef struct {
    char *text;        /* NULL if there are none */
    bool *has_matched; /* at the offset of each pattern in `text`: whether any name has matched it */
} pattern_list;

typedef struct {
    pattern_list only, exclude;
    unsigned noted_exclusions;
    uint32_t highest_label; /* of those that it has decided */
} selection;

_Atomic uint8_t kp_excluding_sinks[LABEL_IDS];
_Atomic uint32_t kp_filtering_sinks;
static _Atomic uint8_t decided_sinks[LABEL_IDS]; /* by label id, a bit for each sink */
static selection selections[KP_MAX_SINKS];

/* Removes the first character of a text that is not empty, and returns its bytes as one number.
 * In UTF-8, those numbers are in the same order as the code points. */
static uint32_t take_character(kp_text *text) {
    uint32_t character = 0;
    do {
        character = character << 8 | (uint8_t)*text->bytes++;
    } while (--text->size && character >= 0xC0 && character < 1 << 24 &&
             (*text->bytes & 0xC0) == 0x80);
    return character;
}

/* Returns the closing bracket of the set, such as [a-z], at the start of a pattern, or NULL. */
static const char *end_of_set(kp_text pattern) {
    size_t first = pattern.size > 1 && pattern.bytes[1] == '!' ? 2 : 1;
    if (pattern.bytes[0] != '[' || pattern.size <= first) return NULL;
    /* The first member may itself be a closing bracket. */
    return memchr(pattern.bytes + first + 1, ']', pattern.size - first - 1);
}

/* Removes a pattern's first item, which is not a star. Returns whether it matches the character. */
static bool take_item(kp_text *pattern, uint32_t character) {
    const char *end = end_of_set(*pattern);
    if (!end) {
        uint32_t wanted = take_character(pattern);
        return wanted == '?' || wanted == character;
    }
    bool is_negated = pattern->bytes[1] == '!', is_member = false;
    const char *first = pattern->bytes + 1 + is_negated;
    for (kp_text members = {first, (size_t)(end - first)}; members.size;) {
        uint32_t low = take_character(&members), high = low;
        if (members.size > 1 && members.bytes[0] == '-') {
            take_character(&members);
            high = take_character(&members);
        }
        is_member |= low <= character && character <= high;
    }
    *pattern = (kp_text){end + 1, pattern->size - (size_t)(end + 1 - pattern->bytes)};
    return is_member != is_negated;
}

/* Matches as Python's fnmatchcase does. The C library's fnmatch has other rules for sets, and
 * depends on the program's locale. */
static bool matches_glob(kp_text pattern, kp_text name) {
    kp_text after_star = {NULL, 0}, name_at_star = name;
    while (name.size || pattern.size) {
        if (pattern.size && pattern.bytes[0] == '*') {
            take_character(&pattern);
            after_star = pattern;
            name_at_star = name;
        } else if (!name.size || !pattern.size || !take_item(&pattern, take_character(&name))) {
            if (!after_star.bytes || !name_at_star.size) return false;
            take_character(&name_at_star); /* try again, with the last star taking one more */
            pattern = after_star;
            name = name_at_star;
        }
    }
    return true;
}

static bool matches_name(kp_text pattern, kp_text name) {
    bool is_same = pattern.size == name.size && memcmp(pattern.bytes, name.bytes, name.size) == 0;
    return is_same || matches_glob(pattern, name);
}

/* A parallel loop also matches by the name of its function, which is before its last ": ". */
static bool matches_label(kp_text pattern, const kp_label *label) {
    kp_text name = label->name;
    if (matches_name(pattern, name)) return true;
    for (size_t end = name.size; label->category == KP_LOOP && end >= 2; end--)
        if (memcmp(name.bytes + end - 2, ": ", 2) == 0)
            return matches_name(pattern, (kp_text){name.bytes, end - 2});
    return false;
}

/* Returns whether any pattern matches. Sets `*is_first_match` if one had matched nothing before. */
static bool any_matches(pattern_list *list, const kp_label *label, bool *is_first_match) {
    bool found = false;
    for (size_t offset = 0; list->text && list->text[offset];) {
        kp_text pattern = {list->text + offset, strcspn(list->text + offset, "\n")};
        if (pattern.size && matches_label(pattern, label)) {
            *is_first_match |= !list->has_matched[offset];
            found = list->has_matched[offset] = true;
        }
        offset += pattern.size + (pattern.bytes[pattern.size] == '\n');
    }
    return found;
}

/* Decides whether a sink records a label. Returns whether the trace should note the name. The
 * caller holds kp_lock. */
static bool decide(int index, const kp_label *label) {
    selection *self = &selections[index];
    uint8_t bit = (uint8_t)(1 << index);
    if (!(kp_filtering_sinks & bit) || decided_sinks[label->id] & bit) return false;
    bool should_note = false;
    if (label->category <= KP_LOOP && label->category != KP_COMPILE) {
        bool is_wanted = any_matches(&self->only, label, &should_note) || !self->only.text;
        if (any_matches(&self->exclude, label, &should_note) || !is_wanted) {
            kp_excluding_sinks[label->id] |= bit;
            should_note |= self->noted_exclusions++ < KP_MAX_NOTED_EXCLUSIONS;
        }
    }
    decided_sinks[label->id] |= bit;
    if (label->id > self->highest_label) self->highest_label = label->id;
    return should_note;
}

static bool includes(kp_thread *thread, int index, uint32_t id) {
    if (KP_UNLIKELY(!(decided_sinks[id] >> index & 1))) {
        const kp_label *label = kprof_label_get(id);
        pthread_mutex_lock(&kp_lock);
        bool should_note = decide(index, label);
        pthread_mutex_unlock(&kp_lock);
        if (should_note) {
            char key[sizeof KP_META_SELECTION_KEY_PREFIX + 16];
            int size = sprintf(key, KP_META_SELECTION_KEY_PREFIX "%u:%u", label->category, id);
            kp_write_metadata(thread, (kp_text){key, (size_t)size}, label->name, true);
        }
    }
    return !(kp_sinks_excluding(id) >> index & 1);
}

bool kp_passes_filters(kp_thread *thread, int index, const kp_record *record) {
    /* These may complete what began before a pause, although their epoch is a later one. */
    bool is_never_paused = record->kind == KP_SECTION_CREATE || record->kind == KP_SECTION_DESTROY ||
                           (record->kind == KP_DEALLOCATE && record->flags != KP_BEGIN_NATIVE);
    if (!is_never_paused && kp_was_paused(index, record->upto)) return false;
    return !record->label || record->kind == KP_STRAY_POP || includes(thread, index, record->label);
}

bool kp_sink_has_span(int index, uint32_t label, uint32_t epoch) {
    return label && epoch >= kp_sink_since[index] && !kp_was_paused(index, epoch) &&
           !(kp_sinks_excluding(label) >> index & 1);
}

static bool copy_patterns(pattern_list *list, const char *text) {
    if (!text || !text[strspn(text, "\n")]) return true;
    list->text = strdup(text);
    list->has_matched = calloc(strlen(text), sizeof(bool));
    return list->text && list->has_matched;
}

bool kp_selection_open(int index, const char *only, const char *exclude) {
    selection *self = &selections[index];
    if (!copy_patterns(&self->only, only) || !copy_patterns(&self->exclude, exclude)) return false;
    if (self->only.text || self->exclude.text) kp_filtering_sinks |= 1u << index;
    return true;
}

void kp_selection_close(int index) {
    selection *self = &selections[index];
    uint8_t others = (uint8_t)~(1 << index);
    kp_filtering_sinks &= others;
    for (uint32_t id = 1; id <= self->highest_label; id++) {
        if (!(decided_sinks[id] >> index & 1)) continue;
        decided_sinks[id] &= others;
        kp_excluding_sinks[id] &= others;
    }
    free(self->only.text);
    free(self->only.has_matched);
    free(self->exclude.text);
    free(self->exclude.has_matched);
    *self = (selection){0};
}
