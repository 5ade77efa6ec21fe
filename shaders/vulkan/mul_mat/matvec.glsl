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
// The including shader gives the type `Piece`, PIECE_LEN, ROWS_ARE_NEIGHBOURS, FETCHES_AHEAD,
// `fetch_piece`, `stage_chunk` and `add_piece`; it includes matvec_input.glsl before them, and this after.
#include "mul_mat/glu.glsl"
#include "rope.glsl"

const uint SLICES = THREADS / ROWS, FETCHED = MATRICES * UNROLL;

shared float partial_sums[MATRICES * COLUMNS * THREADS];
// A column's squares are summed within each subgroup, or the part of one, that staged it.
const uint SUMMERS = STAGERS < SUBGROUP_SIZE ? STAGERS : SUBGROUP_SIZE;
shared float partial_squares[THREADS / SUMMERS];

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
    uint out_row = batch * column_count() + column;
    Finish finish = Finish(column < column_count() && row < p.m, 0, -0.0, vec2(1, 0));
    if (!finish.stores) return finish;
    uint64_t addend_row = adds_per_expert() ? matrix : out_row;
    if (POSITION_TYPE == ABSENT && p.side != 0) {
        finish.addend = F32s(p.side + 4 * (addend_row * p.addend_pitch + row)).at[0];
    }
    if (POSITION_TYPE != ABSENT && row % HEAD_LEN < ROPE_DIMS) {
        int64_t position = load_int(POSITION_TYPE, p.side + column * element_size(POSITION_TYPE));
        uint pair = row % HEAD_LEN / 2;
        float factor = p.factors == 0 ? 1 : F32s(p.factors).at[pair];
        finish.turn = rope_cos_sin(ROPE_FREQUENCIES, pair, position, factor);
    }
    if (p.inner_batches == 0 && p.ids != 0) {
        uint64_t id = p.ids + column * p.id_pitch;
        finish.stores = load_int(id_type(), id) != -1 && load_id(id_type(), id, p.id_limit, out_row);
    }
    finish.target = p.out_rows + (uint64_t(out_row) * p.m + row) * element_size(out_type());
    return finish;
}

void finish_result(Finish finish, uint column, uint row) {
    // The norm is one factor for all of x, so it can wait until here.
    float norm = 1;
    if (GAIN_TYPE != ABSENT) {
        float squares = 0;
        [[unroll]] for (uint i = 0; i < STAGERS / SUMMERS; i++) squares += partial_squares[column * (STAGERS / SUMMERS) + i];
        norm = inversesqrt(squares / p.k + p.eps);
    }
    float value = norm * total(0, column, row);
    if (MATRICES == 2) value = glu(glu_kind(), value, norm * total(MATRICES - 1, column, row));
    if (POSITION_TYPE != ABSENT && finish.turn != vec2(1, 0)) {
        float partner = norm * total(0, column, row ^ 1);
        value = value * finish.turn.x + (row % 2 == 0 ? -partner : partner) * finish.turn.y;
    }
    store_float(out_type(), finish.target, value + finish.addend);
}

// Starts to load the thread's pieces of a row, for the round that begins with piece `first`.
void fetch_round(out Piece fetched[FETCHED], uint row, uint first, uint slice) {
    [[unroll]] for (uint i = 0; i < FETCHED; i++) {
        uint64_t w = i % MATRICES == 0 ? p.w : p.w_up;
        Row weights = row_of(W_TYPE, W_ACCESS, w, p.w_pitch, row, p.k, element_size(W_TYPE));
        fetched[i] = fetch_piece(weights, min(first + i / MATRICES * SLICES + slice, ceil_div(p.k, PIECE_LEN) - 1));
    }
}

void main() {
    uint thread = thread_id();
    uint own_row = ROWS_ARE_NEIGHBOURS ? thread % ROWS : thread / SLICES;
    uint slice = ROWS_ARE_NEIGHBOURS ? thread / ROWS : thread % SLICES;
    uint result = THREADS - 1 - thread;  // the last threads have the least to stage
    uint pieces = ceil_div(p.k, PIECE_LEN);

    // A batch is (outer, inner). Its matrix is `outer`, or the expert that its id names.
    uint group = group_id(), batch = 0, matrix = 0;
    uint64_t x = p.x;
    if (p.inner_batches != 0) {
        uint groups_per_batch = ceil_div(p.m, ROWS * tile_count());
        batch = group / groups_per_batch;
        group %= groups_per_batch;
        uint outer = batch / p.inner_batches, inner = batch % p.inner_batches;
        x += uint64_t(outer) * p.x_outer_pitch + uint64_t(inner) * p.x_inner_pitch;
        matrix = outer;
        uint64_t id = p.ids + uint64_t(outer) * p.id_pitch + inner * element_size(id_type());
        if (p.ids != 0 && !load_id(id_type(), id, p.id_limit, matrix)) return;
    }

    // Columns past the last repeat it.
    uint own_column = thread / STAGERS;
    Row values = dense_row(FORM(X_TYPE, X_ACCESS, x_form()), x + min(own_column, column_count() - 1) * uint64_t(p.x_pitch), p.k);
    float squares = 0;
#define row_at(first_row) (matrix * p.m + min(first_row + own_row, p.m - 1))
    Piece ahead[FETCHED];
    if (FETCHES_AHEAD) fetch_round(ahead, row_at(group * tile_count() * ROWS), 0, slice);
    [[dont_unroll]] for (uint tile = 0; tile < tile_count(); tile++) {
        uint first_row = (group * tile_count() + tile) * ROWS;
        if (first_row >= p.m) break;
        float sums[MATRICES * COLUMNS];
        [[unroll]] for (uint i = 0; i < MATRICES * COLUMNS; i++) sums[i] = 0;
        Finish finish;

        [[dont_unroll]] for (uint first = 0; first < pieces; first += SLICES * UNROLL) {
            Piece fetched[FETCHED];
            if (FETCHES_AHEAD) {
                [[unroll]] for (uint i = 0; i < FETCHED; i++) fetched[i] = ahead[i];
                uint next = first + SLICES * UNROLL;
                bool turns = next >= pieces && tile + 1 < tile_count();
                fetch_round(ahead, turns ? row_at(first_row + ROWS) : row_at(first_row), turns ? 0 : next, slice);
            } else {
                fetch_round(fetched, row_at(first_row), first, slice);
            }
            if (first == 0) finish = prepare_finish(batch, matrix, result / ROWS, first_row + result % ROWS);
            if (first % CHUNK == 0 && (tile == 0 || pieces > CHUNK)) {
                if (first > 0) barrier();
                stage_chunk(values, own_column, first, min(CHUNK, pieces - first), squares);
                barrier();
            }
            [[unroll]] for (uint i = 0; i < FETCHED; i++) {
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
        if (GAIN_TYPE != ABSENT && tile == 0) {
            [[unroll]] for (uint lane = 1; lane < SUMMERS; lane *= 2) squares += subgroupShuffleXor(squares, lane);
            if (thread % SUMMERS == 0) partial_squares[thread / SUMMERS] = squares;
        }
        barrier();
        if (finish.stores) finish_result(finish, result / ROWS, result % ROWS);
    }
}
