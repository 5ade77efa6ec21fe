/* Discovery and inspection. */
#include "support.h"

static void a_registry_describes_itself(const opdock_registry *registry) {
    opdock_info *info;
    OK(opdock_registry_describe, registry, &info);
    const opdock_info *cpu = item(info, "devices", "id", "cpu:0");
    const opdock_info *heap = opdock_info_at(opdock_info_get(cpu, "heaps"), 0);
    CHECK(says(cpu, "kind", "cpu") && says(cpu, "plugin", "cpu"));
    CHECK(opdock_info_int(heap, "size") > 1 << 20 && opdock_info_bool(heap, "host_ram"));
    CHECK(item(item(info, "plugins", "name", "cpu"), "options", "name", "threads"));

    const opdock_info *device = item(info, "devices", "id", "template:0");
    const opdock_info *buffers = opdock_info_get(device, "buffers");
    CHECK(opdock_info_float(buffers, "alignment") == 16 &&
          !opdock_info_get(buffers, "host_import"));
    CHECK(opdock_info_len(device, "plugin") == strlen("template"));
    CHECK(!opdock_info_text(buffers, "alignment") && opdock_info_int(device, "id") == -1);
    CHECK(!opdock_info_at(opdock_info_get(device, "heaps"), 1));

    const opdock_info *skipped = opdock_info_at(opdock_info_get(info, "skipped"), 0);
    CHECK(strstr(opdock_info_text(skipped, "path"), "broken.so"));
    CHECK(opdock_info_len(skipped, "reason") > 0);

    const opdock_info *axpy = item(info, "ops", "name", "template.axpy");
    const opdock_info *inputs = opdock_info_get(axpy, "inputs");
    CHECK(opdock_info_bool(axpy, "own") && item(axpy, "attrs", "name", "a"));
    CHECK(!strcmp(opdock_info_json(opdock_info_at(inputs, 1)),
                  "{\"name\":\"y\",\"optional\":false}"));
    CHECK(item(info, "ops", "name", "rope") &&
          !opdock_info_bool(item(info, "ops", "name", "rope"), "own"));
    opdock_info_free((opdock_info *)axpy); /* A part is left alone. */
    CHECK(says(axpy, "name", "template.axpy"));
    opdock_info_free(info);
}

/* Whether the device takes the node. A refusal must hold these words. */
static bool supports(const opdock_registry *registry, const char *device, const char *op,
                     const char *const *inputs, size_t count, const char *words) {
    opdock_info *answer;
    OK(opdock_registry_supports, registry, device, op, inputs, count, NULL, &answer);
    bool supported = opdock_info_bool(answer, "supported");
    const char *reason = opdock_info_text(answer, "reason");
    CHECK(supported ? !reason : strstr(reason, words) != NULL);
    opdock_info_free(answer);
    return supported;
}

#define TYPES(...) LIST(const char *, __VA_ARGS__)

static void devices_say_what_they_support(const opdock_registry *registry) {
    opdock_info *answer;
    CHECK(supports(registry, "cpu", "mul_mat", TYPES("q4_k[8,256]", "f32[2,256]"), ""));
    CHECK(supports(registry, "cpu", "soft_max", TYPES("f32[4]", NULL), ""));
    CHECK(supports(registry, "template", "template.axpy", TYPES("f32[4]", "f32[4]"), ""));
    CHECK(!supports(registry, "cpu", "template.axpy", TYPES("f32[4]", "f32[4]"), "kernel"));
    CHECK(!supports(registry, "template", "relu", TYPES("f16[4]"), "only f32, not f16"));
    INVALID("no plugin \"npu\"", opdock_registry_supports, registry, "npu", "relu", TYPES("f32[4]"),
            NULL, &answer);
    INVALID("did you mean `relu`", opdock_registry_supports, registry, "cpu", "reluu",
            TYPES("f32[4]"), NULL, &answer);
    INVALID("did you mean `template.axpy`", opdock_registry_supports, registry, "cpu",
            "template.axyp", TYPES("f32[4]", "f32[4]"), NULL, &answer);
    INVALID("not a type", opdock_registry_supports, registry, "cpu", "relu", TYPES("f32"), NULL,
            &answer);
    INVALID("`inputs` is null", opdock_registry_supports, registry, "cpu", "relu", NULL, 1, NULL,
            &answer);
}

static void an_application_may_bring_its_own_folder(void) {
    opdock_options *options;
    opdock_registry *registry;
    opdock_workspace *workspace;
    opdock_info *info;
    OK(opdock_options_new, &options);
    OK(opdock_options_set_bool, options, "search", false);
    OK(opdock_options_set_bool, options, "built_in", false);
    OK(opdock_registry_new, options, &registry);
    INVALID("there are no devices", opdock_workspace_new, registry, NULL, NULL, &workspace);
    opdock_registry_free(registry);

    OK(opdock_options_set_text, options, "plugins", plugin_folder);
    OK(opdock_registry_new, options, &registry);
    OK(opdock_registry_describe, registry, &info);
    opdock_registry_free(registry);
    CHECK(opdock_info_len(info, "devices") == 1 && item(info, "devices", "id", "template:0"));
    opdock_info_free(info);

    OK(opdock_options_set_bool, options, "built_in", true);
    OK(opdock_options_set_text, options, "cpu.threads", "many");
    INVALID("threads", opdock_registry_new, options, &registry);
    OK(opdock_options_set_int, options, "cpu.threads", 1);
    OK(opdock_registry_new, options, &registry);
    opdock_registry_free(registry);
    OK(opdock_options_set_bool, options, "template.turbo", true);
    INVALID("has no option \"turbo\"", opdock_registry_new, options, &registry);
    opdock_options_free(options);
}

static void a_program_may_be_its_own_helper(void) {
    opdock_options *options;
    opdock_registry *registry;
    OK(opdock_options_new, &options);
    OK(opdock_options_set_text, options, "plugins", plugin_folder);
    OK(opdock_options_set_text, options, "isolate", "template");
    OK(opdock_options_set_text, options, "helper", "/no/such/program");
    INVALID("cannot start", opdock_registry_new, options, &registry);
    OK(opdock_options_set_text, options, "helper", "/proc/self/exe");
    OK(opdock_registry_new, options, &registry);
    devices_say_what_they_support(registry);
    opdock_registry_free(registry);
    opdock_options_free(options);
}

void test_registry(void) {
    a_program_may_be_its_own_helper();
    /* The second part's registries live beside this one, and do not change it. */
    opdock_registry *registry = new_registry();
    an_application_may_bring_its_own_folder();
    a_registry_describes_itself(registry);
    devices_say_what_they_support(registry);
    opdock_registry_free(registry);
}
