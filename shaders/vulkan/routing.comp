// Chooses each token's experts and their shares, from its logits: scores, a bias, top_k, the chosen
// scores, normalised and scaled. A subgroup takes a token. Its lanes hold the experts' keys in
// registers, and lane j keeps the j-th choice.
#version 460
#extension GL_GOOGLE_include_directive : require
#define PUSHED_PARAMS \
    uint64_t logits, bias, ids, shares; uint tokens, experts, used; float least_total, scale;
#include "activations.glsl"
#include "team.glsl"

// What makes scores of the logits, and shares of the chosen scores.
const uint NOTHING = 0, SOFT_MAX = 1, SIGMOID = 2, DIVISION = 3;

layout(constant_id = 1) const uint SCORING = SOFT_MAX;
layout(constant_id = 2) const uint SHARING = NOTHING;
layout(constant_id = 3) const bool HAS_BIAS = false;
layout(constant_id = 4) const uint PER_LANE = 4;

// A softmax is exp(x - shift) * scale.
struct SoftMax { float shift, scale; };

float score_of(float logit, SoftMax soft_max) {
    if (SCORING == SOFT_MAX) return exp_of(logit - soft_max.shift) * soft_max.scale;
    return SCORING == SIGMOID ? sigmoid(logit) : logit;
}

float share_of(float score, bool is_chosen) {
    if (SHARING == NOTHING) return score;
    float weight = SHARING == DIVISION ? score : exp_of(score - soft_max_shift(team_max(score)));
    float total = team_sum(is_chosen ? weight : 0.0);
    if (SHARING == DIVISION) return weight / larger(total, p.least_total);
    return weight * soft_max_scale(total);
}

void main() {
    uint token = team_id(), lane = member_id();
    if (token >= p.tokens) return;
    F32s row = F32s(p.logits + uint64_t(token) * (4 * p.experts));
    float logits[PER_LANE], biases[PER_LANE], peak = -INFINITY;
    [[unroll]] for (uint i = 0; i < PER_LANE; i++) {
        uint expert = i * TEAM + lane;
        logits[i] = expert < p.experts ? row.at[expert] : -INFINITY;
        biases[i] = HAS_BIAS && expert < p.experts ? F32s(p.bias).at[expert] : 0.0;
        peak = max(peak, logits[i]);
    }
    SoftMax soft_max = SoftMax(0, 1);
    if (SCORING == SOFT_MAX) {
        soft_max.shift = soft_max_shift(team_max(peak));
        float total = 0;
        [[unroll]] for (uint i = 0; i < PER_LANE; i++) total += exp_of(logits[i] - soft_max.shift);
        soft_max.scale = soft_max_scale(team_sum(total));
    }

    uvec2 keys[PER_LANE];
    [[unroll]] for (uint i = 0; i < PER_LANE; i++) {
        uint expert = i * TEAM + lane;
        float biased = score_of(logits[i], soft_max) + biases[i];
        keys[i] = expert < p.experts ? key_of(biased, expert, true) : LAST_KEY;
    }
    // The lanes past the last choice keep that one.
    uint chosen = 0;
    for (uint choice = 0; choice < p.used; choice++) {
        uvec2 best = keys[0];
        [[unroll]] for (uint i = 1; i < PER_LANE; i++) best = first_of(best, keys[i]);
        best = team_first(best);
        [[unroll]] for (uint i = 0; i < PER_LANE; i++) {
            if (keys[i].y == best.y) keys[i] = LAST_KEY;
        }
        if (lane >= choice) chosen = best.y;
    }

    float share = share_of(score_of(row.at[chosen], soft_max), lane < p.used) * p.scale;
    if (lane >= p.used) return;
    uint64_t offset = 4 * (uint64_t(token) * p.used + lane);
    U32s(p.ids + offset).at[0] = chosen;
    F32s(p.shares + offset).at[0] = share;
}
