/* Generates text with SmolLM2-135M-Instruct. */
#include "support.h"

#define QUESTION "What is the capital of France?"
#define ANSWER "The capital of France is Paris."

typedef struct {
    char text[1024];
    int pieces, most_pieces;
    opdock_generator *generator;
} Stream;

static bool gather(void *user, opdock_channel channel, const char *text, size_t len) {
    Stream *stream = user;
    CHECK(channel == OPDOCK_CHANNEL_ANSWER && len > 0 && strlen(text) == len);
    CHECK(strlen(stream->text) + len < sizeof stream->text);
    strcat(stream->text, text);
    if (stream->generator)
        FAILS(OPDOCK_ERROR_BUSY, "another call is using `generator`", opdock_generator_complete,
              stream->generator, "a", NULL, NULL, NULL, NULL);
    return ++stream->pieces != stream->most_pieces;
}

static void check_answer(opdock_generator *generator, const opdock_chat *chat) {
    Stream stream = {.generator = generator};
    opdock_info *reply;
    OK(opdock_generator_chat, generator, chat, NULL, gather, &stream, &reply);
    CHECK(says(reply, "text", ANSWER) && !strcmp(stream.text, ANSWER) && stream.pieces > 5);
    CHECK(says(reply, "stop", "end token") && opdock_info_len(reply, "prompt_ids") == 37);
    CHECK(opdock_info_int(opdock_info_at(opdock_info_get(reply, "generated_ids"), 0), NULL) == 504);
    CHECK(opdock_info_float(reply, "decode_tps") > 0);
    opdock_info_free(reply);
}

static void a_reply_can_be_cancelled_or_ended(opdock_generator *generator, Watch *watch) {
    opdock_chat *chat;
    opdock_info *reply;
    OK(opdock_chat_new, &chat);
    INVALID("no turns", opdock_generator_chat, generator, chat, NULL, NULL, NULL, NULL);
    INVALID("`content` is not UTF-8", opdock_chat_add, chat, "user", "\xc3");
    OK(opdock_chat_add, chat, "user", QUESTION);

    watch_arm(watch, OPDOCK_STAGE_PROMPT, 16);
    FAILS(OPDOCK_ERROR_CANCELLED, "cancelled", opdock_generator_chat, generator, chat, NULL, NULL,
          NULL, &reply);
    CHECK(!reply && watch->stages[OPDOCK_STAGE_PROMPT].done == 16);

    Stream cancelled = {.pieces = 0};
    watch_arm(watch, OPDOCK_STAGE_REPLY, 2);
    FAILS(OPDOCK_ERROR_CANCELLED, "cancelled", opdock_generator_chat, generator, chat, NULL, gather,
          &cancelled, &reply);
    CHECK(watch_saw_all_of(watch, OPDOCK_STAGE_PROMPT) && !strcmp(cancelled.text, "The capital"));
    watch_resume(watch);
    check_answer(generator, chat);

    /* These land inside runs, which leave the cache half written. */
    for (int round = 0; round < 4; round++) {
        pthread_t thread;
        opdock_status status = OPDOCK_OK;
        CHECK(pthread_create(&thread, NULL, cancel_soon, watch->monitor) == 0);
        while (!status)
            status = opdock_generator_chat(generator, chat, NULL, NULL, NULL, NULL, NULL);
        CHECK(pthread_join(thread, NULL) == 0 && status == OPDOCK_ERROR_CANCELLED);
        watch_resume(watch);
    }
    check_answer(generator, chat);

    Stream ended = {.most_pieces = 3};
    OK(opdock_generator_chat, generator, chat, NULL, gather, &ended, &reply);
    CHECK(says(reply, "stop", "interrupt") && says(reply, "text", "The capital of"));
    opdock_info_free(reply);
    opdock_chat_free(chat);
}

/* The caller frees the text. */
static char *complete(opdock_generator *generator, opdock_options *options, int64_t seed) {
    opdock_info *reply;
    OK(opdock_options_set_int, options, "seed", seed);
    OK(opdock_generator_complete, generator, "1, 2, 3,", options, NULL, NULL, &reply);
    CHECK(says(reply, "stop", "length limit") && opdock_info_len(reply, "generated_ids") == 5);
    char *text = strdup(opdock_info_text(reply, "text"));
    opdock_info_free(reply);
    return text;
}

static void plain_text_is_continued_as_the_options_say(opdock_generator *generator) {
    opdock_options *options;
    OK(opdock_options_new, &options);
    OK(opdock_options_set_int, options, "max_tokens", 5);
    char *greedy = complete(generator, options, 1);
    OK(opdock_options_set_float, options, "temperature", 3);
    OK(opdock_options_set_int, options, "top_k", 0);
    OK(opdock_options_set_int, options, "top_p", 1);
    char *drawn[] = {complete(generator, options, 1), complete(generator, options, 1),
                     complete(generator, options, 2)};
    CHECK(!strcmp(greedy, " 4, 5") && strcmp(greedy, drawn[0]));
    CHECK(!strcmp(drawn[0], drawn[1]) && strcmp(drawn[0], drawn[2]));
    free(greedy), free(drawn[0]), free(drawn[1]), free(drawn[2]);

    char digits[101] = "";
    memset(digits, '7', 100);
    FAILS(OPDOCK_ERROR_CONTEXT_FULL, "100 tokens do not fit in a context of 64",
          opdock_generator_complete, generator, digits, NULL, NULL, NULL, NULL);
    INVALID("empty", opdock_generator_complete, generator, "", NULL, NULL, NULL, NULL);
    INVALID("`prompt` is null", opdock_generator_complete, generator, NULL, NULL, NULL, NULL, NULL);
    OK(opdock_options_set_float, options, "temperature", NAN);
    INVALID("\"temperature\" is NaN", opdock_generator_complete, generator, "a", options, NULL,
            NULL, NULL);
    opdock_options_free(options);
}

void test_models(void) {
    Watch watch;
    opdock_model *model, *local;
    opdock_options *options;
    opdock_generator *generator;
    opdock_info *info;
    watch_start(&watch);
    FAILS(OPDOCK_ERROR_FILE, "lost.gguf", opdock_model_open, "./lost.gguf", NULL, NULL, &model);
    FAILS(OPDOCK_ERROR_FILE, "example.json", opdock_model_open, example_file, NULL, NULL, &model);
    OK(opdock_model_open, model_name, NULL, NULL, &model);
    OK(opdock_model_describe, model, &info);
    CHECK(says(info, "architecture", "llama") && opdock_info_int(info, "layers") == 30);
    CHECK(opdock_info_bool(info, "has_chat_template"));
    opdock_model_free(model);

    const char *folder = opdock_info_text(info, "path");
    test_downloads(folder);
    OK(opdock_options_new, &options);
    OK(opdock_options_set_text, options, "lora", empty_folder);
    FAILS(OPDOCK_ERROR_FILE, "adapter_config.json", opdock_model_open, folder, options, NULL,
          &local);
    opdock_options_free(options);
    OK(opdock_model_open, folder, NULL, NULL, &local);
    opdock_info_free(info);

    opdock_registry *registry = new_registry();
    opdock_workspace *workspace;
    OK(opdock_options_new, &options);
    OK(opdock_options_set_text, options, "devices", "cpu");
    OK(opdock_workspace_new, registry, options, watch.monitor, &workspace);
    opdock_options_free(options), opdock_registry_free(registry);

    OK(opdock_options_new, &options);
    OK(opdock_options_set_int, options, "context", 64);
    OK(opdock_options_set_int, options, "batch", 16);
    OK(opdock_options_set_text, options, "key_type", "i32");
    INVALID("a cache cannot be i32", opdock_generator_new, workspace, local, options, &generator);
    OK(opdock_options_set_text, options, "key_type", "f32");
    watch_arm(&watch, OPDOCK_STAGE_LOAD, 1);
    FAILS(OPDOCK_ERROR_CANCELLED, "cancelled", opdock_generator_new, workspace, local, options,
          &generator);
    CHECK(!generator && !watch_saw_all_of(&watch, OPDOCK_STAGE_LOAD));
    watch_resume(&watch);
    OK(opdock_generator_new, workspace, local, options, &generator);
    CHECK(watch_saw_all_of(&watch, OPDOCK_STAGE_LOAD) &&
          watch_saw_all_of(&watch, OPDOCK_STAGE_COMPILE));
    opdock_options_free(options), opdock_model_free(local), opdock_workspace_free(workspace);

    a_reply_can_be_cancelled_or_ended(generator, &watch);
    OK(opdock_generator_describe, generator, &info);
    CHECK(opdock_info_int(info, "context") == 64 &&
          opdock_info_int(info, "cached_tokens") == 37 + 2);
    CHECK(item(opdock_info_get(info, "plan"), "memory", "device", "cpu:0"));
    opdock_info_free(info);
    plain_text_is_continued_as_the_options_say(generator);
    opdock_generator_free(generator), opdock_monitor_free(watch.monitor);
}
