//! The fuzz targets, over seeded inputs. Each must also get some of them all the way through.

use std::collections::BTreeMap;

use fastrand::Rng;
use opdock::Registry;
use opdock_tests::fuzz::{self, Depth};
use opdock_tests::plugin_path;

/// The CPU, and a device for which most ops are lowered.
fn registry() -> Registry {
    let [cpu, twelve] = ["opdock-cpu", "opdock-twelve"].map(plugin_path);
    fuzz::builder().search(false).built_in(false).plugin(cpu).plugin(twelve).build().unwrap()
}

/// Checks `count` changed seeds, and expects some to stop at each of `depths`.
fn check(
    seeds: &[Vec<u8>],
    count: u64,
    change: fn(&mut Vec<u8>, &mut Rng),
    target: fn(&Registry, &[u8]) -> Depth,
    depths: &[Depth],
) {
    let (registry, mut reached) = (registry(), BTreeMap::<_, u64>::new());
    for seed in 0..count {
        let mut bytes = seeds[seed as usize % seeds.len()].clone();
        change(&mut bytes, &mut Rng::with_seed(seed));
        let run = std::panic::AssertUnwindSafe(|| target(&registry, &bytes));
        let depth = std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("at the seed {seed}"));
        *reached.entry(depth).or_default() += 1;
    }
    assert!(depths.iter().all(|depth| reached.get(depth) > Some(&(count / 200))), "{reached:?}");
}

#[test]
fn a_changed_gguf_file_runs_or_is_refused() {
    let change = |bytes: &mut Vec<u8>, random: &mut Rng| {
        for _ in 0..random.usize(1..3) {
            let at = random.usize(..bytes.len() - 8);
            match random.u8(..16) {
                0 => bytes.truncate(at | 15),
                1..4 => bytes[at..at + 4].fill(random.choice([0, 0x7f, 0xff]).unwrap()),
                4..8 => bytes[at] = random.u8(..),
                _ => bytes[at] ^= 1 << random.u8(..4),
            }
        }
    };
    let depths = [Depth::Refused, Depth::Read, Depth::Built, Depth::Ran];
    check(&fuzz::gguf::seeds(), 1500, change, fuzz::gguf::check, &depths);
}

#[test]
fn a_changed_graph_file_runs_or_is_refused() {
    let change = |bytes: &mut Vec<u8>, random: &mut Rng| {
        let numbers = ["0", "1", "-1", "3", "64", "2147483648", "281474976710656", "1e30", "NaN"];
        let digits = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at].is_ascii_digit()));
        let (at, new) = match random.choice(digits) {
            Some(at) if random.u8(..4) > 0 => (at, random.choice(numbers)),
            _ => (random.usize(..bytes.len()), random.choice(["", "\"", "[", "null", ",", "x"])),
        };
        bytes.splice(at..=at, new.unwrap().bytes());
    };
    let depths = [Depth::Refused, Depth::Read, Depth::Planned, Depth::Ran];
    check(&fuzz::graph_file::seeds(), 3000, change, fuzz::graph_file::check, &depths);
}

#[test]
fn what_the_validator_accepts_runs_or_is_refused() {
    let change = |bytes: &mut Vec<u8>, random: &mut Rng| random.fill(&mut bytes[2..]);
    let depths = [Depth::Built, Depth::Planned, Depth::Ran];
    check(&fuzz::validator::seeds(), 3000, change, fuzz::validator::check, &depths);
}
