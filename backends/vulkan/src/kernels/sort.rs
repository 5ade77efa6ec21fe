//! `top_k`, and `argsort`, which is `top_k` of everything.
//!
//! The first pass sorts runs that fit in shared memory, and keeps at most k keys of each. While
//! that discards half or more, the survivors go through it again. Otherwise runs merge in pairs.

use opdock_sdk::{DType, Tensor};
use opdock_shaders as shaders;

use super::rows::{self, Reduction};
use super::walk::{Operand, Walk, code_of};
use crate::dispatch::{Kernel, Selection};
use crate::driver::adapter::Caps;

const KEY: DType = DType::I64;

/// Cuts rows of `len` entries into runs, and keeps the first `keep` of each, in order.
#[derive(Clone, Copy)]
struct Pass {
    merges: bool,
    len: usize,
    run: usize,
    keep: usize,
}

impl Pass {
    fn runs(&self) -> usize {
        self.len.div_ceil(self.run)
    }

    /// The entries of a row that it leaves.
    fn kept(&self) -> usize {
        self.len / self.run * self.keep + self.keep.min(self.len % self.run)
    }
}

fn passes(len: usize, k: usize, longest_run: usize) -> Vec<Pass> {
    let pass = |merges, len, run| Pass { merges, len, run, keep: k.min(run) };
    let sort = |len: usize| pass(false, len, len.next_power_of_two().clamp(2, longest_run));
    let next = |last: &Pass| {
        (last.runs() > 1).then(|| match 2 * k <= longest_run {
            true => sort(last.kept()),
            false => pass(true, last.kept(), 2 * last.keep),
        })
    };
    std::iter::successors(Some(sort(len)), next).collect()
}

pub fn top_k(x: &Tensor, descending: bool, out: &Tensor, caps: &Caps) -> Selection {
    let k = out.row_len();
    if k == 1 && descending {
        return rows::reduce(Reduction::Argmax, x, out, caps);
    }
    let longest_run =
        (2 * caps.max_threads).min(1 << (caps.shared_bytes / KEY.block_bytes()).ilog2());
    let passes = passes(x.row_len(), k, longest_run);

    // Passes write to two buffers in turn, and none keeps more than the one before.
    let mut kernel = Kernel::default();
    let first_two = passes[..passes.len() - 1].iter().take(2);
    let buffers: Vec<_> =
        first_two.map(|pass| kernel.scratch(KEY.row_bytes(x.rows() * pass.kept()))).collect();

    let mut source = Operand::from(x);
    for (index, pass) in passes.iter().enumerate() {
        let is_last = pass.runs() == 1;
        let target = match is_last {
            true => out.into(),
            false => Operand::dense(
                &buffers[index % 2],
                KEY,
                &[x.outer_shape(), &[pass.kept()]].concat(),
            ),
        };
        let parts = if pass.merges { pass.len } else { pass.runs() };
        for part in Walk::over_rows(x.outer_shape(), parts, [source, target.clone()]).boxes() {
            let dispatch = if pass.merges {
                part.dispatch(&shaders::SORT_MERGE)
            } else {
                let values = code_of((index == 0).then_some(x));
                part.dispatch_teams(&shaders::SORT_BITONIC, pass.run / 2).constants([values])
            };
            let flags = [descending, is_last].map(usize::from);
            let compares = x.rows() * pass.len * pass.run.ilog2().pow(2) as usize;
            let dispatch = dispatch.uints([pass.len, pass.run, pass.keep]).uints(flags);
            kernel.push(dispatch.operations(compares));
        }
        source = target;
    }
    Ok(kernel)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forty_of_200_000_need_under_500_kb_on_the_smallest_device() {
        let passes = passes(200_000, 40, 256);
        assert!(KEY.row_bytes(passes[0].kept() + passes[1].kept()) < 500_000);
        assert_eq!(passes.last().unwrap().kept(), 40);
    }

    #[test]
    fn a_whole_sort_keeps_every_key_and_doubles_its_runs() {
        let runs: Vec<_> = passes(5000, 5000, 2048).iter().map(|p| (p.run, p.kept())).collect();
        assert_eq!(runs, [(2048, 5000), (4096, 5000), (8192, 5000)]);
    }
}
