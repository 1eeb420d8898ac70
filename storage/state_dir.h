/* --state-dir: caches that outlive a restart.
 *
 * The folder holds either no state, or one that is whole and as new as every acknowledged write. A
 * save goes to another name and is renamed once it is on the disk, and a restored state is removed
 * before the first change to any cache. Every function accepts NULL for no folder. */
#pragma once

#include "kvcache/store.h"

typedef struct state_dir state_dir_t;

/* Creates the folder if need be, locks it against other daemons, and restores what it holds into
 * the empty store. A state that cannot be restored is a failure, and is left as it is. `path` must
 * outlive the result, which is to be closed also after a failure. */
attnd_status_t state_dir_open(const char *path, store_t *store, state_dir_t **dir);
void state_dir_close(state_dir_t *dir);

/* Not on the loop thread: it waits for the disk. No cache may change until it has succeeded. */
attnd_status_t state_dir_remove_restored(state_dir_t *dir);

/* While no job runs. */
attnd_status_t state_dir_save(state_dir_t *dir, store_t *store);
