//! Runs the kit on one plugin, in this process and without the built-in plugins. That suits a
//! cross-compiled plugin under an emulator, as in `.ci/arm`.
//!
//! ```text
//! check_plugin LIBRARY DEVICE [SAMPLE]
//! ```

use std::error::Error;

use opdock_check::{Target, Verdict, cases};

const SEED: u64 = 0;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (library, device, sample) = match &arguments[..] {
        [library, device] => (library, device, None),
        [library, device, sample] => (library, device, Some(sample.parse()?)),
        _ => return Err("usage: check_plugin LIBRARY DEVICE [SAMPLE]".into()),
    };
    let registry = opdock::Registry::builder().plugin(library).build()?;
    println!("{device}: {}", registry.device(device)?.info().features.join(" "));
    let target = Target::new(&registry, device);
    let mut cases = cases::all(SEED, false);
    if let Some(count) = sample {
        cases = cases::sample(cases, count, SEED);
    }
    let (mut passed, mut failed) = (0, 0);
    for case in &cases {
        match target.check(case) {
            Verdict::Passed => passed += 1,
            Verdict::Unsupported(_) => {}
            Verdict::Failed(failure) => {
                println!("{}: {}", case.id(), failure.error);
                failed += 1;
            }
        }
    }
    println!("{passed} passed, {failed} failed, {} unsupported", cases.len() - passed - failed);
    if failed > 0 || passed == 0 { Err("the plugin does not conform".into()) } else { Ok(()) }
}
