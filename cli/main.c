#include "cli/bench/bench.h"
#include "cli/bench/profile.h"
#include "cli/commands.h"
#include "cli/serve.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *name, *summary;
    /* Either it takes `flags` of the daemon's (NULL for all of them)... */
    int (*run)(const settings_t *settings);
    const char *const *flags;
    /* ...or it reads its own command line. */
    int (*main)(int argc, char **argv);
} command_t;

static const command_t commands[] = {
    {"serve", "Run the daemon", .run = serve},
    {"info", "Show the device, the kernel families and what was built in", .run = print_info,
     .flags = (const char *const[]){"device", "kernels", NULL}},
    {"health", "Exit with 0 if the daemon at --listen is ready", .run = check_health,
     .flags = (const char *const[]){"listen", NULL}},
    {"bench", "Check a kernel against its reference, then time it", .main = bench_main},
    {"profile", "Record the inside of a kernel's launch as a timeline", .main = profile_main},
};

static void print_usage(FILE *out) {
    fputs("attnd owns a GPU's KV cache, and serves attention and grouped GEMM over HTTP.\n\n"
          "Usage: attnd COMMAND [FLAGS]\n\n",
          out);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  %-9s%s\n", commands[i].name, commands[i].summary);
    fputs("\n`attnd COMMAND --help` lists a command's flags, and `attnd --version` the version.\n",
          out);
}

static bool asks_for_help(const char *word) {
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

static int run_with_settings(const command_t *command, int argc, char **argv) {
    for (int i = 0; i < argc; i++) {
        if (asks_for_help(argv[i])) {
            printf("%s.\n\nUsage: attnd %s [FLAGS]\n\n", command->summary, command->name);
            settings_print_help(command->flags, stdout);
            return EXIT_SUCCESS;
        }
    }
    settings_t settings;
    attnd_status_t status = settings_parse(&settings, command->flags, argc, argv);
    int exit_status = status == ATTND_INVALID_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE;
    if (status == ATTND_OK)
        exit_status = command->run(&settings);
    else
        fprintf(stderr, "attnd %s: %s\n", command->name, attnd_last_error());
    settings_free(&settings);
    return exit_status;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    if (asks_for_help(argv[1]) || strcmp(argv[1], "help") == 0) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("attnd %s\n", attnd_version());
        return EXIT_SUCCESS;
    }
    for (const command_t *command = commands; command < commands + COUNT_OF(commands); command++)
        if (strcmp(argv[1], command->name) == 0)
            return command->main ? command->main(argc - 1, argv + 1)
                                 : run_with_settings(command, argc - 2, argv + 2);
    fprintf(stderr, "attnd: %s is not a command; `attnd --help` lists them\n", argv[1]);
    return EXIT_USAGE;
}
