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
fn bf16_needs_ampere_for_the_tensor_cores() {
    let graph = "mul_mat const:bf16[256,256] f32[1,256]";
    assert_eq!([75, 80].map(|number| files(graph, &caps(number))), ["dots", "matvec"]);
    assert_eq!(files(graph, &Caps { tensor_cores: false, ..caps(80) }), "dots");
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
