// The ops on [N,C,H,W] images; FUNCTION names one of those below. A thread gives the result at `at`.
#include "common.cuh"

// The pixel that a tap of a window reads along one axis. In the padding it is past the image.
DEVICE u64 pixel(const Params& p, int axis, u64 window, u32 tap) {
    return window * p.stride[axis] + tap * p.dilation[axis] - p.padding[axis];
}

DEVICE float im2col(const Params& p, const u64* at) {
    u64 channel = at[3], across = peel(channel, p.kernel[1]), down = peel(channel, p.kernel[0]);
    u64 y = pixel(p, 0, at[1], down), x = pixel(p, 1, at[2], across);
    return y < p.shape[2] && x < p.shape[3] ? p.x.get(at[0], channel, y, x) : 0;
}

DEVICE float im2col_back(const Params& p, const u64* at) {
    // The window whose tap reads this pixel, or one past them all.
    auto window = [&](int axis, u32 tap) {
        u64 reach = at[2 + axis] + p.padding[axis], back = tap * p.dilation[axis], index = reach - back;
        return reach >= back && peel(index, p.stride[axis]) == 0 ? index : ~0ull;
    };
    float sum = 0;
    for (u32 down = 0; down < p.kernel[0]; down++) {
        u64 y = window(0, down);
        for (u32 across = 0; y < p.shape[1] && across < p.kernel[1]; across++) {
            u64 x = window(1, across);
            if (x < p.shape[2]) sum += p.x.get(at[0], y, x, (at[1] * p.kernel[0] + down) * p.kernel[1] + across);
        }
    }
    return sum;
}

template <class F> DEVICE float pool(const Params& p, const u64* at, float neutral, F combine) {
    float result = neutral;
    for (u32 down = 0; down < p.kernel[0]; down++) {
        u64 y = pixel(p, 0, at[2], down);
        float line = neutral;
        for (u32 across = 0; y < p.shape[2] && across < p.kernel[1]; across++) {
            u64 x = pixel(p, 1, at[3], across);
            if (x < p.shape[3]) line = combine(line, p.x.get(at[0], at[1], y, x));
        }
        result = combine(result, line);
    }
    return result;
}

DEVICE float max_pool(const Params& p, const u64* at) { return pool(p, at, -INF, Largest()); }
DEVICE float mean_pool(const Params& p, const u64* at) {
    return pool(p, at, 0, Sum()) / (p.kernel[0] * p.kernel[1]);
}

// The sum of the gradients of those windows over a pixel in which it `counts`.
template <class F> DEVICE float pool_back(const Params& p, const u64* at, F counts) {
    u64 first[2], end[2];
    UNROLL for (int axis = 0; axis < 2; axis++) {
        u64 padded = at[2 + axis] + p.padding[axis], reach = p.kernel[axis] - 1;
        first[axis] = (max(padded, reach) - reach + p.stride[axis] - 1) / p.stride[axis];
        end[axis] = min(padded / p.stride[axis] + 1, p.windows[axis]);
    }
    float sum = 0;
    for (u64 y = first[0]; y < end[0]; y++) {
        for (u64 x = first[1]; x < end[1]; x++) sum += counts(y, x) ? p.grad.get(at[0], at[1], y, x) : 0;
    }
    return sum;
}

// A window's gradient goes to its first largest value, or to its last NaN.
DEVICE float max_pool_back(const Params& p, const u64* at) {
    return pool_back(p, at, [&](u64 window_y, u64 window_x) {
        bool is_first = true, wins = false;
        float best = -INF;
        for (u32 tap = 0; tap < p.kernel[0] * p.kernel[1]; tap++) {
            u64 y = pixel(p, 0, window_y, tap / p.kernel[1]), x = pixel(p, 1, window_x, tap % p.kernel[1]);
            if (y >= p.shape[2] || x >= p.shape[3]) continue;
            float value = p.x.get(at[0], at[1], y, x);
            if (is_first || value != value || value > best) best = value, wins = y == at[2] && x == at[3];
            is_first = false;
        }
        return wins;
    });
}

DEVICE float mean_pool_back(const Params& p, const u64* at) {
    return pool_back(p, at, [](u64, u64) { return true; }) / (p.kernel[0] * p.kernel[1]);
}

DEVICE float clamped(const Params& p, const u64* at, u64 y, u64 x) {
    return p.x.get(at[0], at[1], min(y, p.shape[2] - 1), min(x, p.shape[3] - 1));
}

DEVICE float nearest(const Params& p, const u64* at) {
    return clamped(p, at, at[2] * p.scale_down, at[3] * p.scale_across);
}

DEVICE float bilinear(const Params& p, const u64* at) {
    float y = fmaxf((at[2] + 0.5f) * p.scale_down - 0.5f, 0), down = y - floorf(y);
    float x = fmaxf((at[3] + 0.5f) * p.scale_across - 0.5f, 0), across = x - floorf(x);
    auto line = [&](u64 row) {
        return (1 - across) * clamped(p, at, row, x) + across * clamped(p, at, row, (u64)x + 1);
    };
    return (1 - down) * line(y) + down * line((u64)y + 1);
}

DEVICE void run(const Params& p) {
    await_inputs(p);
    u64 index = thread_number(), at[4] = {index};
    UNROLL for (int axis = 3; axis > 0; axis--) at[axis] = peel(at[0], p.out_shape[axis]);
    if (at[0] >= p.out_shape[0]) return;
    store(p.out.dtype, p.out.start + index * float_bytes(p.out.dtype), FUNCTION(p, at));
}
