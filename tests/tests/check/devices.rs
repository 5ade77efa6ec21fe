//! The built-in plugins conform, and decline nothing.

use opdock_tests::{has_vulkan, opdock};

use crate::counts;

#[test]
fn the_cpu_passes_every_case() {
    let [passed, failed, unsupported] = counts(&opdock("check --device cpu").json());
    assert!(passed >= 20_000 && failed + unsupported == 0, "{passed}, {failed}, {unsupported}");
}

/// The level that the CPU plugin runs at with these flags.
fn cpu_level(flags: &str) -> String {
    let listing = opdock(&format!("devices {flags}")).json();
    let mut devices = listing["devices"].as_array().expect("a list").iter();
    let cpu = devices.find(|device| device["id"] == "cpu:0").expect("a CPU");
    let mut features = cpu["features"].as_array().expect("a list").iter();
    features.find_map(|feature| feature.as_str()?.strip_prefix("level=")).expect("a level").into()
}

#[test]
fn each_other_level_of_this_processor_passes_a_sample_of_other_shapes() {
    let levels: &[_] = if cfg!(target_arch = "x86_64") {
        &["portable", "avx2", "avx-vnni", "avx512", "avx512-bf16", "amx"]
    } else {
        &["portable"]
    };
    let default = cpu_level("");
    for (seed, &level) in (1..).zip(levels) {
        let cap = format!("--option cpu.level={level}");
        // A level that this processor lacks falls back to one below.
        if level != default && cpu_level(&cap) == level {
            let flags = format!("{cap} --threads 3 --seed {seed} --sample 6000");
            let report = opdock(&format!("check --device cpu {flags}")).json();
            assert_eq!(counts(&report)[1..], [0, 0], "{level}");
        }
    }
}

#[test]
fn vulkan_passes_a_sample_under_the_validation_layers() {
    if has_vulkan() {
        let outcome =
            opdock("check --device vulkan --option vulkan.validation=on --sample 600 --json")
                .succeeds();
        assert_eq!((&counts(&outcome.json())[1..], outcome.stderr.as_str()), (&[0, 0][..], ""));
    }
}

#[test]
fn vulkan_passes_a_sample_without_its_optional_features() {
    if has_vulkan() {
        let features = ["coopmat", "coopmat2", "integer_dot", "fusion", "packing"];
        let off = features.map(|feature| format!("--option vulkan.{feature}=off")).join(" ");
        let cases =
            "--case mul_mat,mul_mat_id,flash_attn,fused_glu,fused_rope --seed 1 --sample 150";
        assert_eq!(
            counts(&opdock(&format!("check --device vulkan {off} {cases}")).json())[1..],
            [0, 0]
        );
    }
}
