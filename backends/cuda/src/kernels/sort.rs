//! `top_k`, and `argsort`, which is `top_k` of everything.
//!
//! The first pass sorts runs that fit in shared memory, and keeps at most k keys of each. While
//! that discards half or more, the survivors go through it again. Otherwise runs merge in pairs.

use opdock_sdk::{DType, Tensor};

use super::row_view;
use super::walk::Walk;
use crate::launch::{Kernel, Launch, Params, Selection, Span, View};

/// Two keys for each of a block's threads.
const LONGEST_RUN: usize = 2048;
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

fn passes(len: usize, k: usize) -> Vec<Pass> {
    let pass = |merges, len, run| Pass { merges, len, run, keep: k.min(run) };
    let sort = |len: usize| pass(false, len, len.next_power_of_two().clamp(2, LONGEST_RUN));
    let next = |last: &Pass| {
        (last.runs() > 1).then(|| match 2 * k <= LONGEST_RUN {
            true => sort(last.kept()),
            false => pass(true, last.kept(), 2 * last.keep),
        })
    };
    std::iter::successors(Some(sort(len)), next).collect()
}

pub fn top_k(x: &Tensor, descending: bool, out: &Tensor) -> Selection {
    let passes = passes(x.row_len(), out.row_len());
    // Passes write to two buffers in turn, and none keeps more than the one before.
    let mut kernel = Kernel::default();
    let first_two = passes[..passes.len() - 1].iter().take(2);
    let buffers: Vec<_> =
        first_two.map(|pass| kernel.scratch(KEY.row_bytes(x.rows() * pass.kept()))).collect();

    let (mut source, walk) = (row_view(x), Walk::new(x.outer_shape(), [&x.strides]));
    for (index, pass) in passes.iter().enumerate() {
        let is_last = pass.runs() == 1;
        let target = if is_last { Span::from(out) } else { buffers[index % 2].clone() };
        let launch = match pass.merges {
            true => Launch::over("sort", x.rows() * pass.len),
            false => Launch::new("sort", x.rows() * pass.runs(), (pass.run / 2).max(32))
                .shared(KEY.row_bytes(pass.run)),
        };
        kernel.push(
            launch
                .constant("MERGES", pass.merges)
                .view("x", source)
                .write("out", &target)
                .size("len", pass.len)
                .size("run", pass.run)
                .size("keep", pass.keep)
                .size("kept", pass.kept())
                .uint("descending", descending)
                .uint("is_last", is_last)
                .nested("walk", walk.fields())
                .operations(x.rows() * pass.len * pass.run.ilog2().pow(2) as usize),
        );
        source = View::new(target, KEY, &[]);
    }
    Ok(kernel)
}
