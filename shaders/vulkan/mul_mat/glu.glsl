// The gated activations that fuse with products.
#include "activations.glsl"

const uint NO_GLU = 0, SWIGLU = 1, GEGLU = 2, REGLU = 3;

float glu(uint kind, float gate, float up) {
    return (kind == SWIGLU ? silu(gate) : kind == GEGLU ? gelu(gate) : relu(gate)) * up;
}
