/* Downloads a model from a hub that this program runs on the loopback interface. */
#include "support.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    int listener;
    const char *folder;
} Hub;

/* Answers `METHOD /org/name/resolve/revision/file`, always with the whole file. */
static void answer(const Hub *hub, int client) {
    char request[4096] = "", method[8], name[256], path[4096], chunk[1 << 16];
    for (size_t len = 0; !strstr(request, "\r\n\r\n");) {
        ssize_t more = read(client, request + len, sizeof request - 1 - len);
        if (more <= 0) return;
        len += (size_t)more;
    }
    CHECK(sscanf(request, "%7s /mock/model/resolve/%*[^/]/%255s", method, name) == 2);
    snprintf(path, sizeof path, "%s/%s", hub->folder, name);
    struct stat about = {0};
    FILE *file = stat(path, &about) == 0 ? fopen(path, "rb") : NULL;
    size_t len = (size_t)snprintf(chunk, sizeof chunk,
                                  "HTTP/1.1 %s\r\nContent-Length: %lld\r\nETag: \"%llx\"\r\n"
                                  "X-Repo-Commit: %040d\r\nConnection: close\r\n\r\n",
                                  file ? "200 OK" : "404 Not Found", (long long)about.st_size,
                                  (unsigned long long)about.st_ino, 1);
    /* A client that is cancelled hangs up. */
    while (len > 0 && send(client, chunk, len, MSG_NOSIGNAL) > 0 && file && !strcmp(method, "GET"))
        len = fread(chunk, 1, sizeof chunk, file);
    if (file) fclose(file);
}

static void *serve(void *argument) {
    const Hub *hub = argument;
    for (int client; (client = accept(hub->listener, NULL, NULL)) >= 0; close(client))
        answer(hub, client);
    return NULL;
}

void test_downloads(const char *folder) {
    Hub hub = {socket(AF_INET, SOCK_STREAM, 0), folder};
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(0x7f000001)}};
    socklen_t size = sizeof address;
    pthread_t thread;
    char endpoint[64];
    CHECK(bind(hub.listener, (struct sockaddr *)&address, size) == 0 &&
          listen(hub.listener, 8) == 0);
    CHECK(getsockname(hub.listener, (struct sockaddr *)&address, &size) == 0);
    CHECK(pthread_create(&thread, NULL, serve, &hub) == 0);
    snprintf(endpoint, sizeof endpoint, "http://127.0.0.1:%d", ntohs(address.sin_port));

    Watch watch;
    opdock_options *options;
    opdock_model *model;
    watch_start(&watch);
    OK(opdock_options_new, &options);
    OK(opdock_options_set_text, options, "hub_endpoint", endpoint);
    OK(opdock_options_set_text, options, "hub_cache", empty_folder);
    OK(opdock_options_set_text, options, "hub_token", "");
    OK(opdock_options_set_bool, options, "offline", true);
    FAILS(OPDOCK_ERROR_DOWNLOAD, "mock/model", opdock_model_open, "mock/model", options, NULL,
          &model);

    OK(opdock_options_set_bool, options, "offline", false);
    watch_arm(&watch, OPDOCK_STAGE_DOWNLOAD, 10 << 20);
    FAILS(OPDOCK_ERROR_CANCELLED, "cancelled", opdock_model_open, "mock/model", options,
          watch.monitor, &model);
    CHECK(!model && watch.stages[OPDOCK_STAGE_DOWNLOAD].done < 11 << 20);
    watch_resume(&watch);
    OK(opdock_model_open, "mock/model", options, watch.monitor, &model);
    CHECK(watch_saw_all_of(&watch, OPDOCK_STAGE_DOWNLOAD));

    CHECK(shutdown(hub.listener, SHUT_RDWR) == 0 && pthread_join(thread, NULL) == 0);
    close(hub.listener);
    opdock_model_free(model), opdock_options_free(options), opdock_monitor_free(watch.monitor);
}
