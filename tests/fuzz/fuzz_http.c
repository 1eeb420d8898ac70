/* HTTP framing. A stream of requests must parse the same whole as in pieces, since a difference is
 * how a request hides inside another. */
#include "core/random.h"
#include "fuzz/support/fuzz.h"
#include "server/http.h"

#include <inttypes.h>

enum { MOST_SINK_BYTES = 4096 };

static const char *or_none(const char *value) {
    return value ? value : "(none)";
}

static void note_head(text_t *story, const http_parser_t *parser) {
    const request_head_t *head = &parser->head;
    text_printf(story, "%s %s|%s|%s|%s|%" PRId64 " %" PRId64 " %d %d\n", head->method, head->target,
                or_none(head->host), or_none(head->origin), or_none(head->authorization),
                head->content_length, head->json_bytes, parser->keeps_alive,
                parser->expects_continue);
}

/* Writes down every whole request, cutting the input and the bodies into pieces of random sizes. */
static void tell(text_t *story, const uint8_t *data, size_t size, int64_t most_bytes) {
    static char sink[MOST_SINK_BYTES];
    uint64_t seed = size;
    size_t whole_length = 0;
    http_parser_t parser;
    http_init(&parser);
    iobuf_t input = {data, 0};
    for (http_event_t event = PARSED_INPUT; event != PARSED_ERROR;) {
        if (event == PARSED_INPUT) {
            REQUIRE(input.bytes == 0);
            if (size == 0)
                break;
            input = (iobuf_t){data, (size_t)random_between(&seed, 1, min64(most_bytes, size))};
            data += input.bytes;
            size -= input.bytes;
        }
        parser.to = sink;
        parser.room = (size_t)random_between(&seed, 1, min64(most_bytes, sizeof sink));
        event = http_parse(&parser, &input);
        text_append(story, sink, (size_t)(parser.to - sink));
        if (event == PARSED_HEAD)
            note_head(story, &parser);
        if (event == PARSED_REQUEST)
            whole_length = story->length;
    }
    story->length = whole_length;
    http_free(&parser);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const int64_t piece_bytes[] = {1, 7};
    text_t whole = {0};
    tell(&whole, data, size, INT32_MAX);
    for (size_t i = 0; i < COUNT_OF(piece_bytes); i++) {
        text_t cut = {0};
        tell(&cut, data, size, piece_bytes[i]);
        REQUIRE(cut.length == whole.length);
        REQUIRE(cut.length == 0 || memcmp(cut.data, whole.data, cut.length) == 0);
        text_free(&cut);
    }
    text_free(&whole);
    return 0;
}
