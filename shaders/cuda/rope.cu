// `rope`, after an `rms_norm` and its gain if there is one, and into a cache if there are ids. A warp
// takes a few heads of one token, which share their angles. The blocks after `first_blocks` work on a
// second `Part`.
#include "math.cuh"

template <u32 PART, u32 OUT> DEVICE void turn(const Params& p) {
    const auto& part = p.parts[PART];
    const u32 lane = threadIdx.x % 32, width = part.rope.width, dims = part.rope.dims;
    u64 token = ((u64)blockIdx.x - PART * p.first_blocks) * 4 + threadIdx.x / 32;
    const u32 first = peel(token, (part.heads + HEADS - 1) / HEADS) * HEADS;
    // PAIRS pairs a lane cover most heads, and are ready before x is.
    const bool starts_early = is_settled(part.rope.positions, part.rope.factors, part.gain, part.rows);
    if (!starts_early || token >= part.tokens) await_inputs(p);
    if (token >= part.tokens) return;
    const i64 row = part.rows.present() ? part.rows.integer(token) : token;

    float norms[HEADS];
    for (u32 start = 0; 2 * start < width; start += 32 * PAIRS) {
        uint2 places[PAIRS];
        float2 turns[PAIRS], gains[PAIRS], values[HEADS][PAIRS];
        UNROLL for (int i = 0; i < PAIRS; i++) {
            u32 pair = start + 32 * i + lane;
            bool turned = 2 * pair < dims;
            places[i] = turned && part.halves ? uint2{pair, pair + dims / 2} : uint2{2 * pair, 2 * pair + 1};
            turns[i] = turned ? rotation(part.rope, token, pair) : float2{1, 0};
            auto gain = [&](u32 at) { return NORMALISES && part.gain.present() && at < width ? part.gain.get(at) : 1; };
            gains[i] = {gain(places[i].x), gain(places[i].y)};
        }
        if (starts_early && start == 0) await_inputs(p);
        if (row == -1) return;
        if ((u64)row >= part.row_count) return report_bad_index(p, PART);

        // Values past the end of a head, and heads past the last, repeat the last.
        const u32 count = min(part.heads - first, (u32)HEADS);
        const char* head_at = part.x.at(token, first);
        auto x = [&](const char* head, u32 at) { return load(X, head + min(at, width - 1) * part.x.strides[2]); };
        UNROLL for (int head = 0; head < HEADS; head++) {
            UNROLL for (int i = 0; i < PAIRS; i++) values[head][i] = {x(head_at, places[i].x), x(head_at, places[i].y)};
            if (head + 1 < count) head_at += part.x.strides[1];
        }
        char* out = part.out.start + (row * part.heads + first) * width * float_bytes(OUT);
        UNROLL for (int head = 0; head < HEADS; head++, out += width * float_bytes(OUT)) {
            if (head >= count) break;
            if (start == 0) norms[head] = 1;
            if (NORMALISES && start == 0 && part.gain.present()) {
                float squares = 0;
                UNROLL for (int i = 0; i < PAIRS; i++) {
                    const float a = places[i].x < width ? values[head][i].x : 0, b = places[i].y < width ? values[head][i].y : 0;
                    squares += a * a + b * b;
                }
                _Pragma("unroll 1") for (u32 at = lane; LONG_HEADS && at < width; at += 32) {
                    const float value = x(part.x.at(token, first + head), at);
                    squares = (at == lane ? 0 : squares) + value * value;
                }
                norms[head] = rsqrtf(across_warp(squares, Sum()) / width + part.eps);
            }
            UNROLL for (int i = 0; i < PAIRS; i++) {
                float a = values[head][i].x, b = values[head][i].y;
                if (NORMALISES) a = a * norms[head] * gains[i].x, b = b * norms[head] * gains[i].y;
                float2 t = turns[i], y = {a, b};
                if (2 * (start + 32 * i + lane) < dims) y = {a * t.x - b * t.y, a * t.y + b * t.x};
                if (places[i].x < width) store(OUT, out + places[i].x * float_bytes(OUT), y.x);
                if (places[i].y < width) store(OUT, out + places[i].y * float_bytes(OUT), y.y);
            }
        }
        if (!LONG_HEADS) return;
    }
}

DEVICE void run(const Params& p) {
    if (PARTS == 1 || blockIdx.x < p.first_blocks) turn<0, FIRST_OUT>(p);
    else turn<PARTS - 1, LAST_OUT>(p);
}
