#include "cli/bench/bench.h"
#include "cli/commands.h"

#include <stdlib.h>
#include <string.h>

static const command_t *const commands[] = {
    &(const command_t){"serve", "Run the daemon", SERVE, serve},
    &(const command_t){"info", "Show the device, the kernel families and what was built in", INFO,
                       print_info},
    &(const command_t){"health", "Exit with 0 if the daemon at --listen is ready", HEALTH,
                       check_health},
    &bench_command,
    &profile_command,
};

static void print_usage(FILE *out) {
    fputs("attnd owns a GPU's KV cache, and serves attention and grouped GEMM over HTTP.\n\n"
          "usage: attnd COMMAND [FLAGS]\n\n",
          out);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  %-9s%s\n", commands[i]->name, commands[i]->summary);
    fputs("\n`attnd COMMAND --help` lists a command's flags, and `attnd --version` the version.\n",
          out);
}

int main(int argc, char **argv) {
    if (argc < 2 || asks_for_help(argv[1]) || strcmp(argv[1], "help") == 0) {
        print_usage(argc < 2 ? stderr : stdout);
        return argc < 2 ? EXIT_USAGE : EXIT_SUCCESS;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("attnd %s\n", attnd_version());
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(argv[1], commands[i]->name) != 0)
            continue;
        if (commands[i]->id & (BENCH | PROFILE))
            return suite_main(commands[i], argc - 2, argv + 2);
        return command_main(commands[i], &(settings_t){0}, argc - 1, argv + 1);
    }
    fprintf(stderr, "attnd: %s is not a command; `attnd --help` lists them\n", argv[1]);
    return EXIT_USAGE;
}
