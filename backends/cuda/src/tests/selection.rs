//! Which kernels run.

use super::*;
use crate::select::select;

fn files(graph: &str, caps: &Caps) -> String {
    let launches = launches(graph, caps);
    let name = |launch: &Launch| launch.program().file.trim_start_matches("mul_mat/");
    Vec::from_iter(launches.iter().map(name)).join(" ")
}

#[test]
fn a_decoded_token_takes_few_launches() {
    for caps in [75, 90, 120].map(caps) {
        assert_eq!(files(&heads(1), &caps), "matvec");
        assert_eq!(files(&feed_forward(1), &caps), "matvec matvec");
        assert_eq!(files(&experts(1), &caps), "dots routing matvec matvec mix");
    }
}

#[test]
fn a_prompt_is_staged_once_for_the_products_that_share_it() {
    let expected = "stage_input tensor_tiles stage_input tensor_tiles sum_splits";
    assert_eq!(files(&feed_forward(512), &caps(90)), expected);
    assert_eq!(files(&heads(512), &caps(90)).matches("stage_input").count(), 1);
}

#[test]
fn f32_and_precise_work_stays_off_the_tensor_cores() {
    let attention = attention(1, ["f16"; 2], 128);
    assert_eq!(files(&attention, &caps(90)), "flash_attn/tensor");
    for (graph, expected) in [
        ("mul_mat const:f32[256,256] f32[1,256]", "dots"),
        ("mul_mat const:q4_0[256,256] f32[1,256] precise=true", "dots"),
        ("mul_mat const:f16[256,128] f32[64,128] precise=true", "tiled"),
        (&format!("{attention} precise=true"), "flash_attn/plain"),
    ] {
        assert_eq!(files(graph, &caps(90)), expected, "{graph}");
    }
}

#[test]
fn common_heads_reach_the_tensor_cores_on_cards_with_little_shared_memory() {
    for (architecture, head) in [(75, 64), (75, 128), (86, 256), (120, 256)] {
        for tokens in [1, 512] {
            let graph = attention(tokens, ["f16"; 2], head);
            assert_eq!(files(&graph, &caps(architecture)), "flash_attn/tensor", "{graph}");
        }
    }
}

#[test]
fn bf16_needs_ampere_for_the_tensor_cores() {
    let graph = "mul_mat const:bf16[256,256] f32[1,256]";
    assert_eq!([75, 80].map(|number| files(graph, &caps(number))), ["dots", "matvec"]);
    assert_eq!(files(graph, &Caps { tensor_cores: false, ..caps(80) }), "dots");
}

#[test]
fn chains_of_a_training_step_take_one_launch() {
    for graph in FORMULAS {
        assert_eq!(launches(graph, &caps(90)).len(), 1, "{graph}");
    }
    let column = "neg f32[64,128]; mul $0 f32[64,1]";
    assert_eq!(files(column, &caps(90)), "elementwise elementwise");
}

#[test]
fn gradients_reach_the_tensor_cores_unless_they_are_f32_or_precise() {
    let attention = |dtype, flag| {
        format!(
            "flash_attn_back f32[64,2,64] f32[2,64,64] {dtype}[1,64,64] {dtype}[1,64,64] f32[64,2]
             f32[64,2] scale=0.1 precise={flag}"
        )
    };
    for (graph, expected) in [
        (attention("bf16", false), true),
        (attention("f32", false), false),
        (attention("f16", true), false),
        ("out_prod bf16[512,64] f32[512,64]".into(), true),
        ("out_prod const:q4_0[16,64] f32[16,1]".into(), true),
        ("out_prod f32[512,64] f16[512,64]".into(), false),
        ("out_prod const:f16[512,64] f32[512,64] precise=true".into(), false),
    ] {
        assert_eq!(files(&graph, &caps(86)).contains("tensor"), expected, "{graph}");
    }
}

#[test]
fn hopper_reads_bf16_where_it_lies_unless_staging_pays() {
    let small = "mul_mat bf16[1536,576] f32[4096,576]";
    assert_eq!(files(small, &caps(90)), "direct");
    assert_eq!(files(ACCUMULATION, &caps(90)), "direct sum_splits");
    for (graph, architecture) in [
        (small, 86),
        ("mul_mat bf16[8192,8192] f32[8192,8192]", 90),
        ("mul_mat bf16[1536,572] f32[4096,572]", 90),
    ] {
        let files = files(graph, &caps(architecture));
        assert_eq!(files, "pack_floats stage_input tensor_tiles", "{graph}");
    }
}

#[test]
fn results_that_a_backward_pass_needs_come_from_the_same_pass() {
    let norm = "rms_norm f32[64,576] eps=1e-5; mul $0 f32[576]; sum_rows $0";
    assert_eq!(files(norm, &caps(90)), "rms_norm formula");
    let loss = "neg f32[3,100]; cast f32[3] dtype=i32; cross_entropy_loss $0 $1;
                cross_entropy_loss_back f32[1] $0 $1";
    assert_eq!(files(loss, &caps(90)).matches("cross_entropy").count(), 1);
}

#[test]
fn a_rope_that_reads_another_has_its_own_launch() {
    let graph = "rope f32[4,8,64] i32[4] base=1e4; rope $0 i32[4] base=1e4";
    assert_eq!(files(graph, &caps(90)), "rope rope");
}

#[test]
fn a_large_matrix_is_transposed_a_piece_at_a_time() {
    let node = &parse("out_prod q6_k[128256,4096] f32[128256,512]")[0];
    assert!(select(node, &caps(90)).unwrap().scratch_bytes < 192 << 20);
}

#[test]
fn a_refusal_says_why() {
    for (graph, reason) in [
        ("mul_mat f32[1,4294967296] f32[1,4294967296]", "31 bits"),
        (
            "gated_delta_net f32[1,1,2048] f32[1,1,2048] f32[1,1,4] f32[1,1] f32[1,1] f32[1,2048,4]",
            "D may be at most 1024",
        ),
    ] {
        let refusal = select(&parse(graph)[0], &caps(90)).err().expect(graph).to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
}
