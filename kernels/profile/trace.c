#include "kernels/common/check.h"
#include "kernels/profile/decode.h"

#include <attnd/profile.h>

attnd_status_t attnd_profile_trace(const void *profile, size_t profile_bytes, const char *title,
                                   void *trace, size_t capacity, size_t *trace_bytes) {
    TRY(check_pointer("profile", profile, 8, false));
    TRY(check_pointer("title", title, 1, false));
    TRY(check_pointer("trace", trace, 1, capacity == 0));
    TRY(check_pointer("trace_bytes", trace_bytes, 1, false));
    text_t text = {0};
    attnd_status_t status = profile_decode(profile, profile_bytes, title, &text, NULL);
    *trace_bytes = text.length;
    if (status == ATTND_OK && capacity && text.length <= capacity)
        memcpy(trace, text.data, text.length);
    text_free(&text);
    return status;
}
