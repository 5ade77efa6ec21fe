//! What a model's plan puts on a GPU plugin, and what it fuses and copies there.

use std::path::Path;

use opdock_tests::gguf::Gguf;
use opdock_tests::{has_vulkan, opdock};
use serde_json::Value;

use crate::{seeded_folder, seeded_gguf};

fn plan(model: &Path) -> Value {
    opdock("plan --device cpu,vulkan --prefer vulkan").flag("-m", model).json()
}

#[test]
fn experts_and_delta_nets_stay_on_vulkan_with_their_routing_rope_and_cache_fused() {
    for name in ["qwen3moe", "qwen35moe"].into_iter().take_while(|_| has_vulkan()) {
        let plan = plan(&seeded_gguf(name));
        let nodes = plan["nodes"].as_array().unwrap();
        assert!(nodes.iter().all(|node| node["device"] == "vulkan:0"), "{name}: {plan}");
        for (part, fused) in [
            ("route.ids", "soft_max+top_k+get_rows+sum_rows+div"),
            ("rope_q", "+rope"),
            ("rope_k", "+rope"),
            ("cache_k.set", "+set_rows"),
            ("cache_v.set", "+set_rows"),
        ] {
            let node = nodes.iter().find(|node| node["name"] == format!("blk.1.{part}")).unwrap();
            assert!(
                node["fusion"].as_str().is_some_and(|ops| ops.contains(fused)),
                "{name}: {node}"
            );
        }
    }
}

#[test]
fn a_device_that_imports_files_copies_no_byte_of_a_model() {
    if !has_vulkan() {
        return;
    }
    let listing = opdock("devices --device vulkan").json();
    if listing["devices"][0]["buffers"]["host_import"]["file_mappings"] != true {
        return opdock_tests::skip("the Vulkan device does not import mapped files");
    }
    let folder = tempfile::tempdir().unwrap();
    for model in [Gguf::tiny_llama().write(&folder, "tiny.gguf"), seeded_folder("qwen3")] {
        let used = &plan(&model)["memory_use"][0];
        assert!(used["imported"].as_u64() > Some(0) && used["copied"] == 0, "{used}");
    }
}

#[test]
fn more_memory_never_turns_a_plan_into_a_refusal() {
    let model = seeded_gguf("qwen3moe");
    let mut choices = vec!["cpu"];
    choices.extend(has_vulkan().then_some("cpu,vulkan"));
    for devices in choices {
        let with = |limit: u64| {
            let limits =
                devices.split(',').map(|device| format!(" --memory-limit {device}={limit}"));
            let line = format!("plan --device {devices}{}", String::from_iter(limits));
            opdock(&line).flag("-m", &model).run()
        };
        let alone = opdock("plan --device cpu --step 512").flag("-m", &model).json();
        let needed = alone["memory"]["cpu:0"].as_u64().unwrap();
        // A budget also pays for the pages at the ends of each imported tensor, which outweigh the
        // tensors of so small a model.
        let fits = Vec::from_iter((1..=12).map(|sixths| with(needed * sixths / 6).status == 0));
        assert!(fits.is_sorted() && !fits[0] && fits[11], "{devices}: {fits:?}");
        assert!(with(needed / 100).stderr.contains("--batch"));
    }
}
