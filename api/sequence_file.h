/* A sequence's KV as a safetensors file, which docs/formats.md describes. */
#pragma once

#include "api/exchange.h"

attnd_status_t route_export_sequence(exchange_t *x);
attnd_status_t route_import_sequence(exchange_t *x);
