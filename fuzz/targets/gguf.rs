#![no_main]

use opdock_fuzz::fuzz::gguf;
use opdock_fuzz::{REGISTRY, sow};

libfuzzer_sys::fuzz_target!(init: sow(gguf::seeds()), |bytes: &[u8]| {
    gguf::check(&REGISTRY, bytes);
});
