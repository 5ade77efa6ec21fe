// The operands of attention's gradients, as back_stage.cu writes them and back_tensor.cu reads them.
//
// Each key head has a list of query rows, token by token and in each token head by head, and a list
// of key rows. Both are filled up with zeros to whole blocks of ROWS. A row is
//
//     query   [ q: LEN 16-bit floats | grad: as many | Query ]
//     key     [ k                    | v             | Key   ]
//
// and so an odd number of runs of 16 bytes, in which `load_matrices` meets no bank twice.
//
// q and k are rounded as in the forward op: to f16, or AS_BF16. grad·v − delta cancels, which bf16 is too
// coarse for, so each grad and each v is f16, multiplied by a power of two.
#pragma once
#include "math.cuh"

// `delta` is multiplied as grad is, and the weights that `lse` gives are divided by as much.
struct alignas(16) Query {
    // To the base 2.
    float lse;
    float delta;
    // It sees `count` keys.
    u32 first, count;
};

struct Key {
    // Undoes the scale of v.
    float unit;
};

constexpr u32 ROWS = 64, PITCH = 4 * LEN + sizeof(Query);
