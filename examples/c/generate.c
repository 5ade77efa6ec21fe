/* Streams a model's reply to a prompt. Ctrl-C stops the download, the loading or the reply.
 *
 *   cc generate.c $(pkg-config --cflags --libs opdock) -o generate
 *   ./generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
 */
#include <signal.h>
#include <stdio.h>

#include <opdock.h>

static opdock_monitor *monitor;

static void interrupt(int number) {
    (void)number;
    opdock_monitor_cancel(monitor);
}

static void show_progress(void *user, opdock_stage stage, const char *name, uint64_t done,
                          uint64_t total) {
    int *shown = user;
    if (total == 0 || (stage != OPDOCK_STAGE_DOWNLOAD && stage != OPDOCK_STAGE_LOAD)) return;
    int percent = (int)(100 * done / total);
    if (percent / 10 != *shown / 10)
        fprintf(stderr, "%s: %d%%%c", *name ? name : "loading", percent, done < total ? '\r' : '\n');
    *shown = percent;
}

static bool show_text(void *user, opdock_channel channel, const char *text, size_t len) {
    (void)user;
    if (channel != OPDOCK_CHANNEL_ANSWER) return true;
    return fwrite(text, 1, len, stdout) == len && fflush(stdout) == 0;
}

int main(int argc, char **argv) {
    opdock_error *error = NULL;
    opdock_registry *registry = NULL;
    opdock_workspace *workspace = NULL;
    opdock_model *model = NULL;
    opdock_options *options = NULL;
    opdock_generator *generator = NULL;
    opdock_chat *chat = NULL;
    opdock_info *reply = NULL;
    int shown = 0;

    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL PROMPT\n", argv[0]);
        return 2;
    }
    if (opdock_monitor_new(show_progress, &shown, &monitor, &error)) goto end;
    signal(SIGINT, interrupt);

    if (opdock_model_open(argv[1], NULL, monitor, &model, &error) ||
        opdock_registry_new(NULL, &registry, &error) ||
        opdock_workspace_new(registry, NULL, monitor, &workspace, &error) ||
        opdock_options_new(&options, &error) ||
        opdock_options_set_int(options, "max_tokens", 200, &error) ||
        opdock_generator_new(workspace, model, options, &generator, &error) ||
        opdock_chat_new(&chat, &error) ||
        opdock_chat_add(chat, "user", argv[2], &error) ||
        opdock_generator_chat(generator, chat, NULL, show_text, NULL, &reply, &error))
        goto end;
    putchar('\n');
    fflush(stdout);
    fprintf(stderr, "%zu tokens, stopped by the %s\n", opdock_info_len(reply, "generated_ids"),
            opdock_info_text(reply, "stop"));

end:
    signal(SIGINT, SIG_DFL);
    if (error) fprintf(stderr, "error: %s\n", opdock_error_message(error));
    int failed = error != NULL;
    opdock_info_free(reply);
    opdock_chat_free(chat);
    opdock_generator_free(generator);
    opdock_options_free(options);
    opdock_model_free(model);
    opdock_workspace_free(workspace);
    opdock_registry_free(registry);
    opdock_monitor_free(monitor);
    opdock_error_free(error);
    return failed;
}
