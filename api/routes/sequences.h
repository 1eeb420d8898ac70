/* Sequences in replies. */
#pragma once

#include "kvcache/pages/kv.h"
#include "json/json.h"

/* Appends {id, lengths, steps, num_pages}. */
void json_put_sequence(text_t *text, const kv_t *kv, const sequence_t *sequence);
