//! A few seconds of what the example `endurance` does for minutes.

mod footprint;
mod trials;

use opdock::Helper;
use opdock_tests::{Opdock, has_vulkan};

/// One test, so that no other changes the process's footprint meanwhile.
#[test]
fn threads_replays_and_cycles_are_right_and_leave_the_footprint_flat() {
    let devices: &[_] = if has_vulkan() { &["cpu", "vulkan"] } else { &["cpu"] };
    let helper = Helper::new(Opdock::program());
    let bench = trials::Bench { helper, devices, model_devices: &["cpu"], only: None };
    bench.share(std::time::Duration::from_secs(1));
    bench.replay(1000);
    bench.cycle(4);
}
