// A libggml.so that stands in front of a real one, and makes its CPU as demanding as the backends
// that CI has no hardware for. .ci/ggml builds it.
//
//   as CUDA         it pads the last row of blocks, zeros that padding when it places a tensor, and
//                   reads it in products
//   as Metal        it keeps working memory behind some results
//   as OpenCL, CANN it must be given a weight as a whole, through the tensor that products read
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "ggml-backend.h"

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

enum { ROW_MULTIPLE = 512, WORKING_BYTES = 1024 };

static bool is_product(const struct ggml_tensor *tensor) {
    return tensor->op == GGML_OP_MUL_MAT || tensor->op == GGML_OP_MUL_MAT_ID;
}

static size_t padding(const struct ggml_tensor *tensor) {
    if (ggml_is_quantized(tensor->type)) {
        return ggml_row_size(tensor->type, -tensor->ne[0] & (ROW_MULTIPLE - 1));
    }
    return is_product(tensor) || tensor->op == GGML_OP_FLASH_ATTN_EXT ? WORKING_BYTES : 0;
}

static char *end(const struct ggml_tensor *tensor) {
    return (char *)tensor->data + ggml_nbytes(tensor);
}

const char *ggml_version(void) { return "99.0.0"; }

bool ggml_backend_buft_is_host(ggml_backend_buffer_type_t) { return false; }

void ggml_backend_dev_get_props(ggml_backend_dev_t device, struct ggml_backend_dev_props *out) {
    REAL(ggml_backend_dev_get_props)(device, out);
    out->caps.buffer_from_host_ptr = false;
}

size_t ggml_backend_buft_get_alloc_size(ggml_backend_buffer_type_t, const struct ggml_tensor *tensor) {
    return ggml_nbytes(tensor) + padding(tensor);
}

enum ggml_status ggml_backend_tensor_alloc(
    ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, void *address) {
    enum ggml_status status = REAL(ggml_backend_tensor_alloc)(buffer, tensor, address);
    if (ggml_is_quantized(tensor->type)) memset(end(tensor), 0, padding(tensor));
    return status;
}

void ggml_backend_tensor_set(struct ggml_tensor *tensor, const void *data, size_t offset, size_t size) {
    if (ggml_is_quantized(tensor->type)) {
        GGML_ASSERT(offset == 0 && size == ggml_nbytes(tensor));
        strcpy(tensor->name, "rearranged");
    }
    REAL(ggml_backend_tensor_set)(tensor, data, offset, size);
}

enum ggml_status ggml_backend_graph_compute_async(ggml_backend_t backend, struct ggml_cgraph *graph) {
    for (int index = 0; index < ggml_graph_n_nodes(graph); index++) {
        struct ggml_tensor *node = ggml_graph_node(graph, index);
        if (is_product(node) && ggml_is_quantized(node->src[0]->type)) {
            struct ggml_tensor *weight = node->src[0]->view_src ? node->src[0]->view_src : node->src[0];
            GGML_ASSERT(strcmp(weight->name, "rearranged") == 0);
            for (size_t at = 0; at < padding(weight); at++) GGML_ASSERT(end(weight)[at] == 0);
        }
        // Each node runs alone, so that its working memory is spoiled when a GPU would spoil it.
        struct ggml_context *context = ggml_init((struct ggml_init_params){1 << 14, NULL, true});
        struct ggml_cgraph *alone = ggml_new_graph_custom(context, 1, false);
        ggml_graph_add_node(alone, node);
        if (!node->view_src) memset(end(node), 0x7f, padding(node));
        enum ggml_status status = REAL(ggml_backend_graph_compute_async)(backend, alone);
        ggml_free(context);
        if (status != GGML_STATUS_SUCCESS) return status;
    }
    return GGML_STATUS_SUCCESS;
}
