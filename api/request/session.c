#include "api/request/session.h"

#include "core/alloc.h"

typedef struct attachment {
    void *object;
    void (*close)(void *object);
    struct attachment *earlier;
} attachment_t;

session_t *session_create(bool is_local, pid_t pid) {
    session_t *session = mem_alloc(sizeof *session);
    if (session)
        *session = (session_t){.is_local = is_local, .pid = pid, .holds = 1};
    return session;
}

session_t *session_hold(session_t *session) {
    session->holds++;
    return session;
}

void session_release(session_t *session) {
    if (--session->holds > 0)
        return;
    for (attachment_t *attachment; (attachment = session->attachments); mem_free(attachment)) {
        session->attachments = attachment->earlier;
        attachment->close(attachment->object);
    }
    mem_free(session);
}

attnd_status_t session_attach(session_t *session, void *object, void (*close)(void *object)) {
    attachment_t *attachment = mem_alloc(sizeof *attachment);
    if (!attachment)
        return ATTND_OUT_OF_MEMORY;
    *attachment = (attachment_t){object, close, session->attachments};
    session->attachments = attachment;
    return ATTND_OK;
}

void *session_find(const session_t *session, void (*close)(void *object)) {
    const attachment_t *attachment = session->attachments;
    while (attachment && attachment->close != close)
        attachment = attachment->earlier;
    return attachment ? attachment->object : NULL;
}
