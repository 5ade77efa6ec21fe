// The skeleton of a product with up to 8 rows of x (here *columns*), which is bound by reading w.
//
//              K, in pieces                 A workgroup takes `tiles` of ROWS rows, one after
//         +--+--+--+--+--+--+--+--+         another. A thread keeps to one row, and takes every
//    ROWS | 0| 1| 2| 0| 1| 2| 0| 1|         SLICES-th piece of it, UNROLL pieces at a time. x waits
//         +--+--+--+--+--+--+--+--+         in shared memory, CHUNK pieces of it at once.
//
// Before the product, x may get rms_norm and a gain. After it may come a GLU with the product of a
// second matrix, an addend, a rotation of adjacent pairs, and a store to rows that ids choose. So a
// layer of a language model needs only four of these, and each barrier saved is microseconds.
//
// The including shader gives the type `Piece`, PIECE_LEN, ROWS_ARE_NEIGHBOURS, `fetch_piece`,
// `stage_chunk` and `add_piece`; it includes matvec_input.glsl before them, and this after.
#include "mul_mat/glu.glsl"
#include "rope.glsl"

const uint SLICES = THREADS / ROWS;
const uint MATRICES = GLU == NO_GLU ? 1 : 2;

shared float partial_sums[MATRICES * COLUMNS * THREADS];
shared float partial_squares[COLUMNS * SUBGROUPS];

float total(uint matrix, uint column, uint row) {
    vec4 sums = vec4(0);  // four short chains of additions, for the latency
    [[unroll]] for (uint slice = 0; slice < SLICES; slice++) {
        sums[slice % 4] += partial_sums[(matrix * COLUMNS + column) * THREADS + slice * ROWS + row];
    }
    return sums.x + sums.y + (sums.z + sums.w);
}

// What a thread needs to finish one result. It is read while the first weights are on their way.
struct Finish {
    bool stores;
    uint64_t target;
    float addend;
    vec2 turn;
};

Finish prepare_finish(uint batch, uint matrix, uint column, uint row) {
    uint out_row = batch * COLUMNS + column;
    Finish finish = Finish(column < COLUMNS && row < p.m, 0, 0, vec2(1, 0));
    if (!finish.stores) return finish;
    uint64_t addend_row = ADDS_PER_EXPERT ? matrix : out_row;
    if (ADDS) finish.addend = F32s(p.side + 4 * (addend_row * p.addend_pitch + row)).at[0];
    if (POSITION_TYPE != ABSENT && row % HEAD_LEN < ROPE_DIMS) {
        int64_t position = load_int(POSITION_TYPE, p.side + column * element_size(POSITION_TYPE));
        uint pair = row % HEAD_LEN / 2;
        float factor = p.factors == 0 ? 1 : F32s(p.factors).at[pair];
        finish.turn = rope_cos_sin(ROPE_FREQUENCIES, pair, position, factor);
    }
    if (SCATTERS) {
        uint64_t id = p.ids + column * p.id_pitch;
        finish.stores = load_int(ID_TYPE, id) != -1 && load_id(ID_TYPE, id, p.id_limit, out_row);
    }
    finish.target = p.out_rows + (uint64_t(out_row) * p.m + row) * element_size(OUT_TYPE);
    return finish;
}

void finish_result(Finish finish, uint column, uint row) {
    // The norm is one factor for all of x, so it can wait until here.
    float norm = 1;
    if (GAIN_TYPE != ABSENT) {
        float squares = 0;
        [[unroll]] for (uint i = 0; i < SUBGROUPS; i++) squares += partial_squares[column * SUBGROUPS + i];
        norm = inversesqrt(squares / p.k + p.eps);
    }
    float value = norm * total(0, column, row);
    if (GLU != NO_GLU) value = glu(GLU, value, norm * total(MATRICES - 1, column, row));
    if (POSITION_TYPE != ABSENT && finish.turn != vec2(1, 0)) {
        float partner = norm * total(0, column, row ^ 1);
        value = value * finish.turn.x + (row % 2 == 0 ? -partner : partner) * finish.turn.y;
    }
    store_float(OUT_TYPE, finish.target, ADDS ? value + finish.addend : value);
}

void main() {
    uint thread = gl_LocalInvocationIndex;
    uint own_row = ROWS_ARE_NEIGHBOURS ? thread % ROWS : thread / SLICES;
    uint slice = ROWS_ARE_NEIGHBOURS ? thread / ROWS : thread % SLICES;
    uint result = THREADS - 1 - thread;  // the last threads have the least to stage
    uint pieces = ceil_div(p.k, PIECE_LEN);

    // A batch is (outer, inner). Its matrix is `outer`, or the expert that its id names.
    uint group = group_id(), batch = 0, matrix = 0;
    uint64_t x = p.x;
    if (BATCHED) {
        uint groups_per_batch = ceil_div(p.m, ROWS * p.tiles);
        batch = group / groups_per_batch;
        group %= groups_per_batch;
        uint outer = batch / p.inner_batches, inner = batch % p.inner_batches;
        x += uint64_t(outer) * p.x_outer_pitch + uint64_t(inner) * p.x_inner_pitch;
        matrix = outer;
        uint64_t id = p.ids + uint64_t(outer) * p.id_pitch + inner * element_size(ID_TYPE);
        if (ID_TYPE != ABSENT && !load_id(ID_TYPE, id, p.id_limit, matrix)) return;
    }

    float squares[COLUMNS];
    [[dont_unroll]] for (uint tile = 0; tile < p.tiles; tile++) {
        uint first_row = (group * p.tiles + tile) * ROWS;
        if (first_row >= p.m) break;
        uint row = matrix * p.m + min(first_row + own_row, p.m - 1);
        float sums[MATRICES * COLUMNS];
        [[unroll]] for (uint i = 0; i < MATRICES * COLUMNS; i++) sums[i] = 0;
        Finish finish;

        [[dont_unroll]] for (uint first = 0; first < pieces; first += SLICES * UNROLL) {
            Piece fetched[MATRICES * UNROLL];
            [[unroll]] for (uint i = 0; i < MATRICES * UNROLL; i++) {
                uint64_t w = i % MATRICES == 0 ? p.w : p.w_up;
                Row weights = row_of(W_TYPE, W_ACCESS, w, p.w_pitch, row, p.k, element_size(W_TYPE));
                fetched[i] = fetch_piece(weights, min(first + i / MATRICES * SLICES + slice, pieces - 1));
            }
            if (first == 0) finish = prepare_finish(batch, matrix, result / ROWS, first_row + result % ROWS);
            if (first % CHUNK == 0 && (tile == 0 || pieces > CHUNK)) {
                if (first > 0) barrier();
                [[unroll]] for (uint column = 0; column < COLUMNS; column++) {
                    if (first == 0) squares[column] = 0;
                    Row values = dense_row(X_TYPE, X_ACCESS, x + column * uint64_t(p.x_pitch), p.k);
                    stage_chunk(values, column, first, min(CHUNK, pieces - first), squares[column]);
                }
                barrier();
            }
            [[unroll]] for (uint i = 0; i < MATRICES * UNROLL; i++) {
                uint piece = first + i / MATRICES * SLICES + slice;
                if (piece >= pieces) continue;
                [[unroll]] for (uint column = 0; column < COLUMNS; column++) {
                    add_piece(sums[i % MATRICES * COLUMNS + column], fetched[i], column, piece % CHUNK);
                }
            }
        }

        if (tile > 0) barrier();
        [[unroll]] for (uint i = 0; i < MATRICES * COLUMNS; i++) {
            partial_sums[i * THREADS + slice * ROWS + own_row] = sums[i];
        }
        [[unroll]] for (uint column = 0; column < COLUMNS; column++) {
            if (GAIN_TYPE == ABSENT || tile > 0) continue;
            float sum = subgroupAdd(squares[column]);
            if (subgroupElect()) partial_squares[column * SUBGROUPS + gl_SubgroupID] = sum;
        }
        barrier();
        if (finish.stores) finish_result(finish, result / ROWS, result % ROWS);
    }
}
