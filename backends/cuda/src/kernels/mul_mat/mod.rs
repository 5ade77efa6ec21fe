//! Matrix products: `mul_mat`, `mul_mat_id`, `out_prod` and `conv_2d`.
//!
//! Packed weights go to the tensor cores: `matvec` for a few rows of x, `tensor_tiles` for more.
//! That one also packs other weights on the way, where it pays, and `outer` hands it `out_prod`; on
//! Hopper, `direct` takes bf16 as it lies. The rest is `plain`, in f32. `fused` folds neighbouring
//! nodes into these.

mod direct;
pub mod fused;
mod matvec;
mod operands;
mod outer;
mod plain;
mod tensor_tiles;

use opdock_sdk::{Binary, DType, Node, Op, Refusal, Tensor, TensorType};

pub use self::plain::conv_2d;
pub use self::tensor_tiles::MOST_EXPERTS;
use super::rope::Rotation;
use super::walk::has_aligned_runs;
use super::{row_view, stride};
use crate::driver::adapter::Caps;
use crate::launch::{Launch, Params, Selection, Span, View, require};
use crate::pack::Format;

/// An `rms_norm` of x, and its gain, before the products that read it.
#[derive(Clone, Copy)]
struct Norm<'a> {
    gain: &'a Tensor,
    eps: f32,
    /// Where the products' kernel must store it too.
    result: Option<&'a Tensor>,
}

/// What happens to a product's result before it is stored, in this order.
#[derive(Clone, Default)]
struct Epilogue<'a> {
    /// The product is the gate, and this is the matrix of `up`.
    glu: Option<(Glu, &'a Tensor)>,
    /// f32 values, by the result's row, its expert and its column.
    addend: View,
    /// Of adjacent pairs.
    rope: Rotation<'a>,
    /// A `set_rows`, and its ids.
    scatter: Option<(&'a Node, &'a Tensor)>,
    descent: Option<Descent<'a>>,
}

/// An `opt_step_sgd` whose gradient is the product. This is how gradients are accumulated too.
#[derive(Clone, Copy)]
struct Descent<'a> {
    rate: &'a Tensor,
    factor: Option<&'a Tensor>,
    weight_decay: f32,
}

impl Descent<'_> {
    /// Makes a launch of sum_splits.cu take the step.
    fn after(self, sum: Launch) -> Launch {
        sum.constant("DESCENDS", true)
            .view("rate", self.rate)
            .view("factor", self.factor)
            .float("weight_decay", self.weight_decay)
    }
}

impl Epilogue<'_> {
    fn stores_heads(&self) -> bool {
        self.rope.positions.is_some() || self.scatter.is_some()
    }

    fn glu_code(&self) -> usize {
        self.glu.map_or(0, |(glu, _)| glu as usize)
    }
}

/// The codes of math.cuh, where 0 is none.
#[derive(Clone, Copy)]
enum Glu {
    Swiglu = 1,
    Geglu,
    Reglu,
}

impl Glu {
    fn of(f: Binary) -> Option<Self> {
        match f {
            Binary::Swiglu => Some(Self::Swiglu),
            Binary::Geglu => Some(Self::Geglu),
            Binary::Reglu => Some(Self::Reglu),
            _ => None,
        }
    }
}

/// A `mul_mat`, `mul_mat_id` or `out_prod`, with all that was folded into its end.
struct Product<'a> {
    node: &'a Node,
    w: &'a Tensor,
    x: Tensor,
    /// The experts, for `mul_mat_id`.
    ids: Option<&'a Tensor>,
    /// It is an `out_prod`: the rows of w and x run across K.
    outer: bool,
    precise: bool,
    epilogue: Epilogue<'a>,
    /// The result of the epilogue's last node.
    out: &'a Tensor,
}

impl<'a> Product<'a> {
    fn of(node: &'a Node) -> Option<Self> {
        let (w, x, ids, outer, precise) = match node.op().ok()? {
            Op::MulMat { w, x, precise } => (w, as_one_matrix(w, x), None, false, precise),
            Op::MulMatId { w, x, ids, precise } => (w, x.clone(), Some(ids), false, precise),
            Op::OutProd { a, b, precise } => (a, b.clone(), None, true, precise),
            _ => return None,
        };
        Some(Self {
            node,
            w,
            x,
            ids,
            outer,
            precise,
            epilogue: Epilogue::default(),
            out: node.output(),
        })
    }

    /// The values in a row of the result.
    fn m(&self) -> usize {
        self.node.output().row_len()
    }

    fn k(&self) -> usize {
        self.w.shape[self.w.rank() - 1 - usize::from(self.outer)]
    }

    /// The rows of the result, in all batches.
    fn result_rows(&self) -> usize {
        self.node.output().rows()
    }

    /// Whether all the rows of x are one list that meets one matrix, or the experts.
    fn is_unbatched(&self) -> bool {
        self.ids.is_some() || self.w.rank() == 2 && self.x.rank() <= if self.outer { 2 } else { 3 }
    }

    /// Whether the memory of x runs across K, as in a weight's gradient.
    fn x_lies_in_columns(&self) -> bool {
        self.outer && stride(&self.x, 0) < stride(&self.x, 1)
    }

    /// Whether a bf16 w becomes f16, with a scale for each column. A weight's gradient sums over many
    /// tokens and mostly cancels, so it is worth three more bits of x.
    fn rescales_w(&self) -> bool {
        self.x_lies_in_columns() && self.w.dtype == DType::BF16 && self.w.layout == 0
    }

    /// The dtype of the tiles in which w meets the tensor cores. Blocks cannot be transposed.
    fn tile_dtype(&self) -> DType {
        match (self.outer, Format::of(self.w.dtype).brain && !self.rescales_w()) {
            (false, _) => self.w.dtype,
            (true, false) => DType::F16,
            (true, true) => DType::BF16,
        }
    }

    /// Adds x for input.cuh, by token, by choice and by column, with the norm if there is one.
    fn with_input(&self, launch: Launch, norm: Option<Norm>) -> Launch {
        let (mut x, gain) = (self.x.clone(), norm.map(|norm| norm.gain));
        if self.outer {
            x.ty.shape.swap(0, 1);
            x.strides.swap(0, 1);
        }
        let x = &x;
        let is_wide = x.dtype == DType::F32 && has_aligned_runs(x);
        let strides = match x.rank() {
            2 => [stride(x, 1), 0, stride(x, 0)],
            _ => [stride(x, 2), stride(x, 1), stride(x, 0)],
        };
        launch
            .constant("VECTORS", is_wide && gain.is_none_or(has_aligned_runs))
            .view("x", View::from(x).with_strides(&strides))
            .view("gain", gain.map(row_view).unwrap_or_default())
            .float("eps", norm.map_or(0.0, |norm| norm.eps))
            .uint("k", self.k())
            .uint("used", if x.rank() == 2 { 1 } else { self.node.output().shape[1] })
    }
}

/// A contiguous tensor as a matrix.
fn as_rows(tensor: &Tensor, rows: usize, row_len: usize) -> Tensor {
    let ty = TensorType::new(tensor.dtype, [rows, row_len]);
    Tensor { strides: ty.dense_strides(), ty, ..tensor.clone() }
}

/// Where one matrix serves every batch of a contiguous x, those batches are just more rows.
fn as_one_matrix(w: &Tensor, x: &Tensor) -> Tensor {
    let is_one = w.shape[..w.rank() - 2].iter().all(|&extent| extent == 1);
    if is_one && x.is_contiguous() {
        as_rows(x, x.outer_shape().iter().product(), x.row_len())
    } else {
        x.clone()
    }
}

/// Adds the `partials` of each split of K, and the addend, into `out`.
fn sum_splits(partials: Span, splits: usize, addend: View, m: usize, out: &Tensor) -> Launch {
    let run = if m.is_multiple_of(4) && out.offset.is_multiple_of(16) { 4 } else { 1 };
    Launch::over("mul_mat/sum_splits", out.len() / run)
        .constant("RUN", run)
        .read("partials", partials)
        .view("addend", addend)
        .write("out", out)
        .size("len", out.len())
        .size("m", m)
        .uint("splits", splits)
}

/// About how many clocks that takes for these products.
fn summing(products: &[Product], splits: usize, caps: &Caps) -> usize {
    let results: usize = products.iter().map(|product| product.out.bytes()).sum();
    if splits > 1 { 4000 + (splits + 1) * results / (16 * caps.cores) } else { 0 }
}

/// The kernel of products that share their x.
fn products(norm: Option<Norm>, products: &[Product], caps: &Caps) -> Selection {
    let is_packed = |product: &Product| product.w.layout != 0;
    for product in products.iter().filter(|product| is_packed(product)) {
        if product.precise {
            return Err(Refusal::because("packed weights take no precise product"));
        }
        if !product.is_unbatched() {
            return Err(Refusal::Strides);
        }
    }
    if products.iter().any(|product| product.epilogue.descent.is_some()) {
        require(norm.is_none() && products.iter().all(|it| tensor_tiles::takes(it, caps)))?;
        return direct::select(products, caps);
    }
    let keeps_norm = norm.is_some_and(|norm| norm.result.is_some());
    if !keeps_norm
        && products.iter().all(is_packed)
        && products.iter().all(|product| matvec::takes(product, caps))
    {
        return matvec::select(norm, products, caps);
    }
    require(products.iter().all(|product| !product.epilogue.stores_heads()))?;
    let takes_tiles = products.iter().all(|product| tensor_tiles::takes(product, caps));
    if takes_tiles
        && norm.is_none()
        && let Ok(kernel) = direct::select(products, caps)
    {
        return Ok(kernel);
    }
    match products {
        [product] if takes_tiles && product.outer && product.epilogue.glu.is_none() => {
            outer::select(product, caps)
        }
        _ if takes_tiles && !keeps_norm && products.iter().all(|product| !product.outer) => {
            tensor_tiles::select(norm, products, caps)
        }
        [product] if !is_packed(product) && !takes_tiles && product.epilogue.glu.is_none() => {
            plain::select(norm, product, caps)
        }
        _ => Err(Refusal::NoKernel),
    }
}

/// The kernel of one `mul_mat`, `mul_mat_id` or `out_prod`.
pub fn select(node: &Node, caps: &Caps) -> Selection {
    products(None, &[Product::of(node).ok_or(Refusal::NoKernel)?], caps)
}

/// `get_rows` from a matrix that was packed for its products.
pub fn packed_rows(table: &Tensor, ids: &Tensor, out: &Tensor) -> Selection {
    let (&[rows, len], &[picks]) = (&table.shape[..], &ids.shape[..]) else {
        return Err(Refusal::because("a packed table takes only one list of ids"));
    };
    Ok(Launch::over("mul_mat/packed_rows", out.len())
        .dtype("W", table.dtype)
        .read("table", table)
        .view("ids", ids)
        .write("out", out)
        .size("picks", picks)
        .uint("m", rows)
        .uint("k", len)
        .into())
}
