/* An ordered set of distinct 64-bit keys, whose nodes live inside its items. All zeros is an empty
 * tree. Each operation takes logarithmic time and never allocates. */
#pragma once

#include "core/util.h"

typedef struct tree_node {
    int64_t key;
    struct tree_node *left, *right;
} tree_node_t;

typedef struct {
    tree_node_t *root;
} tree_t;

void tree_insert(tree_t *tree, tree_node_t *node, int64_t key);
void tree_remove(tree_t *tree, tree_node_t *node);

/* The node with the lowest key above `key`, or NULL. */
tree_node_t *tree_after(const tree_t *tree, int64_t key);
