#![no_main]

use opdock_fuzz::fuzz::graph_file;
use opdock_fuzz::{REGISTRY, sow};

libfuzzer_sys::fuzz_target!(init: sow(graph_file::seeds()), |bytes: &[u8]| {
    graph_file::check(&REGISTRY, bytes);
});
