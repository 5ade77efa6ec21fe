// `rope`, after an `rms_norm` and its gain if there is one, and into a cache if there are ids. A warp
// takes a few heads of one token, which share their angles.
#include "math.cuh"

DEVICE void run(const Params& p) {
    const u32 lane = threadIdx.x % 32, width = p.rope.width, dims = p.rope.dims;
    u64 token = thread_number() / 32;
    const u32 first = peel(token, (p.heads + HEADS - 1) / HEADS) * HEADS;
    // PAIRS pairs a lane cover most heads, and are ready before x is.
    const bool starts_early = is_settled(p.rope.positions, p.rope.factors, p.gain, p.rows);
    if (!starts_early || token >= p.tokens) await_inputs(p);
    if (token >= p.tokens) return;
    const i64 row = p.rows.present() ? p.rows.integer(token) : token;

    float norms[HEADS];
    for (u32 start = 0; 2 * start < width; start += 32 * PAIRS) {
        uint2 places[PAIRS];
        float2 turns[PAIRS], gains[PAIRS], values[HEADS][PAIRS];
        UNROLL for (int i = 0; i < PAIRS; i++) {
            u32 pair = start + 32 * i + lane;
            bool turned = 2 * pair < dims;
            places[i] = turned && p.halves ? uint2{pair, pair + dims / 2} : uint2{2 * pair, 2 * pair + 1};
            turns[i] = turned ? rotation(p.rope, token, pair) : float2{1, 0};
            auto gain = [&](u32 at) { return p.gain.present() && at < width ? p.gain.get(at) : 1; };
            gains[i] = {gain(places[i].x), gain(places[i].y)};
        }
        if (starts_early && start == 0) await_inputs(p);
        if (row == -1) return;
        if ((u64)row >= p.row_count) return report_bad_index(p);

        auto x = [&](u32 head, u32 at) {
            return at < width ? load(X, p.x.at(token, min(first + head, p.heads - 1), at)) : 0;
        };
        UNROLL for (int i = 0; i < PAIRS * HEADS; i++) {
            values[i / PAIRS][i % PAIRS] = {x(i / PAIRS, places[i % PAIRS].x), x(i / PAIRS, places[i % PAIRS].y)};
        }
        UNROLL for (int head = 0; head < HEADS; head++) {
            if (start == 0) norms[head] = 1;
            if (start == 0 && p.gain.present()) {
                float squares = 0;
                UNROLL for (float2 pair : values[head]) squares += pair.x * pair.x + pair.y * pair.y;
                if (width > 64 * PAIRS) {
                    squares = 0;
                    for (u32 at = lane; at < width; at += 32) squares += x(head, at) * x(head, at);
                }
                norms[head] = rsqrtf(across_warp(squares, Sum()) / width + p.eps);
            }
            if (first + head >= p.heads) continue;
            char* out = p.out + (row * p.heads + first + head) * width * float_bytes(OUT);
            UNROLL for (int i = 0; i < PAIRS; i++) {
                float a = values[head][i].x * norms[head] * gains[i].x;
                float b = values[head][i].y * norms[head] * gains[i].y;
                float2 t = turns[i], y = {a, b};
                if (2 * (start + 32 * i + lane) < dims) y = {a * t.x - b * t.y, a * t.y + b * t.x};
                if (places[i].x < width) store(OUT, out + places[i].x * float_bytes(OUT), y.x);
                if (places[i].y < width) store(OUT, out + places[i].y * float_bytes(OUT), y.y);
            }
        }
    }
}
