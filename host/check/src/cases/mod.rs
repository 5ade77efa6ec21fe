//! The cases, a file for each family of ops. The seed chooses their shapes, layouts and values.

mod attention;
mod draft;
mod elementwise;
mod fusions;
mod images;
mod large;
mod model;
mod movement;
mod own;
mod products;
mod recurrent;
mod rows;
mod training;

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use opdock_ops::DType;

use crate::Case;
use draft::Draft;
pub use model::of_graphs;
pub use own::of_own_ops;

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
const INTEGERS: [DType; 2] = [DType::I32, DType::I64];
const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;
const NOT_FINITE: &[f64] = &[NAN, INF, -INF];
const F16_LIMITS: &[f64] = &[65504.0, -65504.0, 60000.0, -33000.0];
const F16_SUBNORMALS: &[f64] = &[6e-8, -6e-8, 3e-6, -2e-5, 6.09e-5];

fn dtypes(wanted: impl Fn(DType) -> bool) -> Vec<DType> {
    DType::ALL.iter().copied().filter(|&dtype| wanted(dtype)).collect()
}

/// The floats and the block formats.
fn weight_dtypes() -> Vec<DType> {
    dtypes(|dtype| !dtype.is_int())
}

/// The dtypes that `set_rows` can write, and so that a cache can have.
fn cache_dtypes() -> Vec<DType> {
    dtypes(|dtype| dtype.is_float() || dtype.is_encodable())
}

/// Collects cases, and drops any that it has already.
struct Suite {
    seed: u64,
    cases: Vec<Case>,
    seen: HashSet<String>,
    drafts: HashMap<&'static str, u64>,
    kept: HashMap<&'static str, usize>,
}

impl Suite {
    fn collect(seed: u64, fill: impl FnOnce(&mut Suite)) -> Vec<Case> {
        let (cases, seen, drafts, kept) = Default::default();
        let mut suite = Suite { seed, cases, seen, drafts, kept };
        fill(&mut suite);
        suite.cases
    }

    /// Adds `count` drafts to a group. Each has its own random numbers, so that a change to one
    /// group leaves the others as they were.
    fn add(&mut self, group: &'static str, count: usize, write: impl Fn(&mut Draft)) {
        for _ in 0..count {
            let mut seed = DefaultHasher::new();
            let drafts = self.drafts.entry(group).or_default();
            (self.seed, group, *drafts).hash(&mut seed);
            *drafts += 1;

            let mut draft = Draft::new(seed.finish());
            write(&mut draft);
            let case = draft.finish();
            if self.seen.insert(case.to_string()) {
                let kept = self.kept.entry(group).or_default();
                self.cases.push(Case { group, number: *kept, ..case });
                *kept += 1;
            }
        }
    }
}

/// The whole suite. `large` adds tensors past 4 GiB.
pub fn all(seed: u64, large: bool) -> Vec<Case> {
    Suite::collect(seed, |suite| {
        elementwise::add(suite);
        movement::add(suite);
        rows::add(suite);
        products::add(suite);
        attention::add(suite);
        recurrent::add(suite);
        images::add(suite);
        training::add(suite);
        fusions::add(suite);
        large::add(suite, large);
    })
}

/// About `count` of the cases, with at least one from each group.
pub fn sample(cases: Vec<Case>, count: usize, seed: u64) -> Vec<Case> {
    let (mut rng, total) = (fastrand::Rng::with_seed(seed), cases.len());
    let mut groups = HashSet::new();
    cases
        .into_iter()
        .filter(|case| groups.insert(case.group) || rng.usize(..total) < count)
        .collect()
}
