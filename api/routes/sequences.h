/* Sequences in replies. */
#pragma once

#include "api/json/json.h"
#include "kvcache/pages/kv.h"

/* Appends {id, lengths, steps, num_pages}. */
void json_put_sequence(text_t *text, const kv_t *kv, const sequence_t *sequence);
