#![no_main]

use opdock_fuzz::fuzz::validator;
use opdock_fuzz::{REGISTRY, sow};

libfuzzer_sys::fuzz_target!(init: sow(validator::seeds()), |bytes: &[u8]| {
    validator::check(&REGISTRY, bytes);
});
