// pass.glsl on VK_KHR_cooperative_matrix, with factors in f16 and sums in f32.
//
// Each subgroup holds SIDE records. Their dot products with a tile pass through shared memory, where
// LANES threads to a record turn them into slopes and weights. These go to f16 over a power of two,
// the record's *unit*, which is that of its sums too. It rises when a tile would overflow it.
#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#define NARROW_RESULTS true
#include "flash_attn_back/pass.glsl"

layout(constant_id = 7) const uint SIDE = 16;  // of every matrix

#define Left coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor

const uint LANES = SUBGROUP_SIZE / SIDE, OWN = OTHERS / LANES;
// The matrices along a row.
const uint DEPTH = RUNS * 8 / SIDE, RESULTS = HOLDS_KEYS ? 2 : 1;
const uint PITCH = OTHERS / 4 + 1;

// For the first rows and for the second: the dot products, then the factors, at last the results.
shared uvec4 exchange[2 * ROWS * PITCH];
shared float shrinks[2 * ROWS];

Left held_rows[2 * DEPTH];
Sums sums[RESULTS * DEPTH];
ivec2 units = ivec2(-126);

uint exchange_row(uint which, uint row) { return (which * ROWS + row) * PITCH; }

// Raises the units so that f16 holds factors of this size, with room for the next tiles to be larger.
void fit_units(vec2 largest) {
    [[unroll]] for (uint lane = 1; lane < LANES; lane *= 2) largest = max(largest, subgroupShuffleXor(largest, lane));
    ivec2 exponents = (floatBitsToInt(largest) >> 23 & 255) - 127;
    ivec2 raised = mix(units, exponents - 10, greaterThan(exponents - units, ivec2(14)));
    if (!JOINS_SUBGROUP_BARRIERS && subgroupAll(raised == units)) return;
    [[unroll]] for (uint which = 0; which < RESULTS; which++) {
        float shrink = power_of_two(max(units[which] - raised[which], -127));
        if (thread_id() % LANES == 0) shrinks[which * ROWS + thread_id() / LANES] = shrink;
    }
    units = raised;
    subgroupBarrier();
    [[unroll]] for (uint which = 0; which < RESULTS; which++) {
        Sums spread;
        coopMatLoad(spread, shrinks, which * ROWS + gl_SubgroupID * SIDE, 0, COLUMN_MAJOR);
        [[unroll]] for (uint i = 0; i < DEPTH; i++) sums[which * DEPTH + i] *= spread;
    }
}

// Takes in the staged tile, which starts at `first`.
void meet(Note held, uint first) {
    uint row = thread_id() / LANES, first_row = gl_SubgroupID * SIDE, own_first = thread_id() % LANES * OWN;
    [[unroll]] for (uint which = 0; which < 2; which++) {
        [[unroll]] for (uint other = 0; other < OTHERS; other += SIDE) {
            Sums dots = Sums(0);
            [[unroll]] for (uint i = 0; i < DEPTH; i++) {
                Right passing;
                coopMatLoad(passing, others, other * RECORD + which * RUNS + i * SIDE / 8, RECORD, COLUMN_MAJOR);
                dots = coopMatMulAdd(held_rows[which * DEPTH + i], passing, dots);
            }
            coopMatStore(dots, exchange, exchange_row(which, first_row) + other / 4, PITCH, ROW_MAJOR);
        }
    }
    subgroupBarrier();

    vec4 factors[2][OWN / 4];
    vec2 largest = vec2(0);
    [[unroll]] for (uint i = 0; i < OWN / 4; i++) {
        vec4 scores = uintBitsToFloat(exchange[exchange_row(0, row) + own_first / 4 + i]);
        vec4 pulls = uintBitsToFloat(exchange[exchange_row(1, row) + own_first / 4 + i]);
        [[unroll]] for (uint j = 0; j < 4; j++) {
            uint other = own_first + 4 * i + j;
            vec2 pair = slope_and_weight(held, row, staged_note(other), first + other, vec2(scores[j], pulls[j]));
            factors[0][i][j] = pair.x;
            factors[1][i][j] = pair.y;
            largest = max(largest, abs(vec2(pair.x, HOLDS_KEYS ? pair.y : 0.0)));
        }
    }
    subgroupBarrier();
    fit_units(largest);
    [[unroll]] for (uint which = 0; which < RESULTS; which++) {
        [[unroll]] for (uint i = 0; i < OWN / 8; i++) {
            mat2x4 eight = mat2x4(factors[which][2 * i], factors[which][2 * i + 1]) * power_of_two(-units[which]);
            exchange[exchange_row(which, row) + own_first / 8 + i] = to_halves(eight);
        }
    }
    subgroupBarrier();

    [[unroll]] for (uint which = 0; which < RESULTS; which++) {
        [[unroll]] for (uint other = 0; other < OTHERS; other += SIDE) {
            Left shares;
            coopMatLoad(shares, exchange, exchange_row(which, first_row) + other / 8, PITCH, ROW_MAJOR);
            [[unroll]] for (uint i = 0; i < DEPTH; i++) {
                Right passing;
                coopMatLoad(passing, others, other * RECORD + which * RUNS + i * SIDE / 8, RECORD, ROW_MAJOR);
                sums[which * DEPTH + i] = coopMatMulAdd(shares, passing, sums[which * DEPTH + i]);
            }
        }
    }
}

void main() {
    uint first = start_block(), end = any_end, row = thread_id() / LANES, first_row = gl_SubgroupID * SIDE;
    if (first < end) fetch(first);
    Note held = held_note(row);
    U32x4s records = held_record(first_row);
    [[unroll]] for (uint i = 0; i < 2 * DEPTH; i++) coopMatLoad(held_rows[i], records.at, i * SIDE / 8, RECORD, ROW_MAJOR);
    [[unroll]] for (uint i = 0; i < RESULTS * DEPTH; i++) sums[i] = Sums(0);
    [[dont_unroll]] for (; first < end; first += OTHERS) {
        stash();
        barrier();
        if (first + OTHERS < end) fetch(first + OTHERS);
        meet(held, first);
        barrier();
    }

    [[unroll]] for (uint i = 0; i < RESULTS * DEPTH; i++) {
        coopMatStore(sums[i], exchange, exchange_row(0, first_row), PITCH, ROW_MAJOR);
        subgroupBarrier();
        [[unroll]] for (uint part = 0; part < SIDE / 4; part += LANES) {
            uint quad = part + thread_id() % LANES;
            vec4 four = uintBitsToFloat(exchange[exchange_row(0, row) + quad]) * power_of_two(units[i / DEPTH]);
            store_sums(i / DEPTH, row, i % DEPTH * SIDE + 4 * quad, four);
        }
        subgroupBarrier();
    }
}
