/* A doubly linked list whose links live inside its items. All zeros is an empty list. */
#pragma once

#include "core/util.h"

typedef struct link {
    struct link *previous, *next;
} link_t;

typedef struct {
    link_t *first, *last;
    size_t count;
} list_t;

/* The item that holds `link`, or NULL if `link` is. */
#define LIST_ITEM(link, type, member) ((type *)list_item(link, offsetof(type, member)))

static inline void *list_item(link_t *link, size_t offset) {
    return link ? (char *)link - offset : NULL;
}

static inline void list_append(list_t *list, link_t *link) {
    *link = (link_t){.previous = list->last};
    *(list->last ? &list->last->next : &list->first) = link;
    list->last = link;
    list->count++;
}

static inline void list_prepend(list_t *list, link_t *link) {
    *link = (link_t){.next = list->first};
    *(list->first ? &list->first->previous : &list->last) = link;
    list->first = link;
    list->count++;
}

static inline void list_remove(list_t *list, link_t *link) {
    *(link->previous ? &link->previous->next : &list->first) = link->next;
    *(link->next ? &link->next->previous : &list->last) = link->previous;
    *link = (link_t){0};
    list->count--;
}

/* Removes and returns the first link, or NULL. */
static inline link_t *list_shift(list_t *list) {
    link_t *link = list->first;
    if (link)
        list_remove(list, link);
    return link;
}
