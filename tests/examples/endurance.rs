//! Shares registries between threads, replays sessions and reopens registries, and checks every
//! result and that memory, threads and descriptors stay flat.
//!
//!     cargo run -p opdock-tests --example endurance -- SECONDS REPLAYS CYCLES [PLACE]
//!
//! A trial that is given 0 is left out. PLACE, such as `cpu` or `isolated-vulkan`, limits the last two.

#[path = "../tests/endurance/footprint.rs"]
mod footprint;
#[path = "../tests/endurance/trials.rs"]
mod trials;

use std::error::Error;
use std::time::Duration;

use opdock::{Helper, Registry};

fn main() -> Result<(), Box<dyn Error>> {
    opdock::serve_if_asked(std::env::args_os());
    let numbers = std::env::args()
        .skip(1)
        .take(3)
        .map(|word| word.parse())
        .collect::<Result<Vec<usize>, _>>();
    let Ok(&[seconds, replays, cycles]) = numbers.as_deref() else {
        return Err("usage: endurance SECONDS REPLAYS CYCLES [PLACE]".into());
    };
    let has_vulkan = Registry::discover()?.device("vulkan").is_ok();
    let devices: &[_] = if has_vulkan { &["cpu", "vulkan"] } else { &["cpu"] };
    // At a low priority on a busy machine, a software driver takes minutes to compile.
    let helper = Helper::new(std::env::current_exe()?).deadline(Duration::from_secs(900));
    let bench =
        trials::Bench { helper, devices, model_devices: devices, only: std::env::args().nth(4) };
    if bench.places().next().is_none() {
        return Err("there is no such place here".into());
    }
    if seconds > 0 {
        bench.share(Duration::from_secs(seconds as u64));
    }
    if replays > 0 {
        bench.replay(replays);
    }
    if cycles > 0 {
        bench.cycle(cycles);
    }
    Ok(())
}
