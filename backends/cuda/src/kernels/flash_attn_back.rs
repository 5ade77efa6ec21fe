//! `flash_attn_back`: the host's side of back.cu, back_stage.cu and back_tensor.cu in
//! shaders/cuda/flash_attn/. One pass gives dq, and another dk and dv.

use opdock_sdk::{DType, Node, Op, Refusal, Tensor};

use super::stride;
use super::walk::has_aligned_runs;
use crate::driver::adapter::Caps;
use crate::launch::{Kernel, Launch, Params, Selection, View};
use crate::pack;

/// The rows in a block of staged.cuh.
const ROWS: usize = 64;

/// The op's inputs and attributes.
struct Attention<'a> {
    grad: &'a Tensor,
    q: &'a Tensor,
    k: &'a Tensor,
    v: &'a Tensor,
    lse: &'a Tensor,
    delta: &'a Tensor,
    mask: Option<&'a Tensor>,
    ranges: Option<&'a Tensor>,
    scale: f32,
    softcap: f32,
}

impl Attention<'_> {
    fn longest_head(&self) -> usize {
        self.q.row_len().max(self.v.row_len())
    }

    fn with_sizes(&self, launch: Launch) -> Launch {
        launch
            .uint("depth", self.q.row_len())
            .uint("groups", self.v.shape[0])
            .uint("keys", self.v.shape[1])
            .uint("width", self.v.row_len())
    }

    /// Adds what both kinds of pass take. `dv` is there for the pass that holds keys.
    fn with_results(&self, launch: Launch, dq_or_dk: &Tensor, dv: Option<&Tensor>) -> Launch {
        self.with_sizes(launch)
            .constant("HOLDS_KEYS", dv.is_some())
            .view("mask", self.mask)
            .write("dq_or_dk", dq_or_dk)
            .write_optional("dv", dv)
            .float("scale", self.scale)
            .float("softcap", self.softcap)
    }

    fn plain(&self, [dq, dk, dv]: [&Tensor; 3]) -> Selection {
        /// A warp holds six rows in its registers.
        const LONGEST_HEAD: usize = 1024;
        if self.longest_head() > LONGEST_HEAD {
            return Err(Refusal::because(format!("a head may hold at most {LONGEST_HEAD} values")));
        }
        let pass = |(first, dv): (&Tensor, _)| {
            let launch = Launch::over("flash_attn/back", 32 * first.shape[0] * first.shape[1]);
            self.with_results(launch, first, dv)
                .needs_cache()
                .constant("EACH", self.longest_head().div_ceil(32).next_power_of_two())
                .view("grad", self.grad)
                .view("q", self.q)
                .view("k", self.k)
                .view("v", self.v)
                .view("lse", self.lse)
                .view("delta", self.delta)
                .view("ranges", self.ranges)
                .uint("heads", self.q.shape[0])
                .uint("tokens", self.q.shape[1])
                .operations(16 * self.q.len() * self.v.shape[1])
        };
        Ok([(dq, None), (dk, Some(dv))].into_iter().map(pass).collect())
    }

    /// The launch of back_stage.cu for the queries or the keys, less what it writes.
    fn stage(&self, queries: bool, rows: usize) -> Launch {
        let Self { grad, q, k, v, .. } = *self;
        let by_head = [1, 2, 0].map(|back| stride(grad, back));
        let (left, right, right_view) = match queries {
            true => (q, grad, View::from(grad).with_strides(&by_head)),
            false => (k, v, v.into()),
        };
        let vectors = has_aligned_runs(left) && has_aligned_runs(right);
        let known = |tensor: &Tensor| if vectors { tensor.dtype } else { DType::F32 };
        self.with_sizes(Launch::new("flash_attn/back_stage", k.shape[0] * rows.div_ceil(ROWS), 256))
            .constant("BOUNDS", 256)
            .constant("QUERIES", queries)
            .constant("VECTORS", vectors)
            .dtype("LEFT", known(left))
            .dtype("RIGHT", known(right))
            .view("left", left)
            .view("right", right_view)
            .view("lse", self.lse)
            .view("delta", self.delta)
            .view("ranges", self.ranges)
            .uint("rows", rows)
            .uint("ratio", left.shape[0] / k.shape[0])
    }

    /// back_tensor.cu, if it suits these tensors.
    fn on_tensor_cores(&self, [dq, dk, dv]: [&Tensor; 3], caps: &Caps) -> Option<Kernel> {
        /// The most columns of the results that a warp has registers for.
        const WIDEST_SPAN: usize = 128;
        let Self { q, k, v, .. } = *self;
        let len = self.longest_head().next_power_of_two().max(64);
        let rounds = k.dtype == v.dtype && k.dtype.is_float() && pack::suits(k.dtype, caps);
        if !rounds || len > 256 || [q, k, v].iter().any(|tensor| tensor.is_empty()) {
            return None;
        }
        let (pitch, span) = (4 * len + 16, len.min(WIDEST_SPAN));
        let shared = |tile: usize| (ROWS + 2 * tile) * pitch;
        // A few words of shared memory are static.
        let fits = |&tile: &usize| tile * span <= 4096 && shared(tile) + 1024 <= caps.shared_bytes;
        let tile = [64, 32, 16].into_iter().find(fits)?;
        let with_layout = |launch: Launch| {
            launch.constant("LEN", len).constant("AS_BF16", k.dtype == DType::BF16)
        };

        // Of the queries, and of the keys.
        let (mut kernel, groups) = (Kernel::default(), k.shape[0]);
        let rows = [q.rows() / groups, k.shape[1]];
        let blocks = rows.map(|rows| rows.div_ceil(ROWS));
        let staged = blocks.map(|blocks| kernel.scratch(groups * blocks * ROWS * pitch));
        let bounds = kernel.scratch(8 * groups * blocks[0]);
        for (side, queries) in [true, false].into_iter().enumerate() {
            kernel.push(
                with_layout(self.stage(queries, rows[side]))
                    .write("out", &staged[side])
                    .write_optional("bounds", queries.then_some(&bounds)),
            );
        }
        for (held, first, dv) in [(1, dk, Some(dv)), (0, dq, None)] {
            let launch = Launch::new("flash_attn/back_tensor", groups * blocks[held], 128);
            kernel.push(
                with_layout(self.with_results(launch, first, dv))
                    .times(len / span)
                    .shared(shared(tile))
                    .constant("BOUNDS", 128)
                    .constant("SPAN", span)
                    .constant("TILE", tile)
                    .constant("ADJUSTS", self.mask.is_some() || self.softcap != 0.0)
                    .read("held", &staged[held])
                    .read("passing", &staged[1 - held])
                    .read("bounds", &bounds)
                    .uint("rows", rows[held])
                    .uint("held_blocks", blocks[held])
                    .uint("passing_blocks", blocks[1 - held])
                    .uint("sharers", q.shape[0] / groups)
                    .operations(q.len() * k.shape[1] / 4),
            );
        }
        Some(kernel)
    }
}

pub fn select(node: &Node, caps: &Caps) -> Selection {
    let Op::FlashAttnBack { grad, q, k, v, lse, delta, mask, ranges, scale, softcap, precise } =
        node.op()?
    else {
        return Err(Refusal::NoKernel);
    };
    let attention = Attention { grad, q, k, v, lse, delta, mask, ranges, scale, softcap };
    let results = [0, 1, 2].map(|result| &node.outputs[result]);
    let tiled = (!precise).then(|| attention.on_tensor_cores(results, caps)).flatten();
    tiled.map_or_else(|| attention.plain(results), Ok)
}
