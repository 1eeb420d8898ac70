/* A treap. Priorities are hashes of the nodes' addresses, so no choice of keys can unbalance it. */
#include "core/tree.h"

#include "core/random.h"

static uint64_t priority(const tree_node_t *node) {
    return mix64((uintptr_t)node);
}

void tree_insert(tree_t *tree, tree_node_t *node, int64_t key) {
    tree_node_t **link = &tree->root;
    while (*link && priority(*link) > priority(node))
        link = key < (*link)->key ? &(*link)->left : &(*link)->right;

    /* The node takes this place, and the subtree that had it is split around the key. */
    tree_node_t *rest = *link, **lower = &node->left, **higher = &node->right;
    node->key = key;
    *link = node;
    while (rest) {
        if (rest->key < key) {
            *lower = rest;
            rest = *(lower = &rest->right);
        } else {
            *higher = rest;
            rest = *(higher = &rest->left);
        }
    }
    *lower = *higher = NULL;
}

void tree_remove(tree_t *tree, tree_node_t *node) {
    tree_node_t **link = &tree->root, *lower = node->left, *higher = node->right;
    while (*link != node)
        link = node->key < (*link)->key ? &(*link)->left : &(*link)->right;
    while (lower && higher) {
        if (priority(lower) > priority(higher)) {
            *link = lower;
            lower = *(link = &lower->right);
        } else {
            *link = higher;
            higher = *(link = &higher->left);
        }
    }
    *link = lower ? lower : higher;
}

tree_node_t *tree_after(const tree_t *tree, int64_t key) {
    tree_node_t *found = NULL;
    for (tree_node_t *node = tree->root; node; node = node->key > key ? node->left : node->right)
        if (node->key > key)
            found = node;
    return found;
}
