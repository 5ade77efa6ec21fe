//! Large products on a driver that runs on the processor, such as lavapipe.

use opdock_shaders as shaders;

use super::Product;
use super::problem::{ExpertTiles, Problem, Side, Tiles};
use crate::dispatch::{Kernel, Selection};
use crate::driver::adapter::Caps;

/// Smaller matrices take little time either way. They keep the kernels of a real GPU, since a
/// software driver's main use is to test those.
const LEAST_WEIGHTS: usize = 100_000;

pub fn takes(product: &Product, caps: &Caps) -> bool {
    caps.software && !product.outer && product.m() * product.k() >= LEAST_WEIGHTS
}

pub fn select(product: &Product, caps: &Caps) -> Selection {
    let mut kernel = Kernel::default();
    let rows_per_matrix = product.result_rows() / product.matrices();
    let n = if rows_per_matrix < 3 { 1 } else { 8 };
    let experts = ExpertTiles::sort(&mut kernel, product, n, caps);
    let problem = Problem::new(product, Side::of(&product.x)?, experts)?;
    let tiles = Tiles::new(&shaders::MUL_MAT_SOFTWARE, (caps.subgroup_size, n), 1);
    problem.push(&mut kernel, tiles, |dispatch| {
        dispatch.threads(caps.subgroup_size).constants(problem.x.constants)
    });
    Ok(kernel)
}
