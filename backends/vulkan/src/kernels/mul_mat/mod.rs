//! Matrix products: `mul_mat`, `mul_mat_id`, `out_prod` and `conv_2d`.
//!
//! A few rows of x go to `matvec`. More go to a tiled kernel: `coopmat` where the device and the
//! dtypes allow it, else `tiled`. `fused` folds neighbouring nodes into these. A driver on the
//! processor has `software` instead.

mod coopmat;
pub mod fused;
mod matvec;
mod problem;
mod software;
mod staging;
mod tiled;

use opdock_sdk::{Binary, Node, Op, Refusal, Tensor, TensorType};
use opdock_shaders as shaders;

pub use self::tiled::conv_2d;
use super::operand::stride;
use crate::dispatch::{Dispatch, Selection, require};
use crate::driver::adapter::Caps;
use crate::pack;

/// What happens to x before the products that read it.
#[derive(Clone, Copy)]
enum Prologue<'a> {
    None,
    Norm {
        gain: &'a Tensor,
        eps: f32,
    },
    /// x is the gate.
    Glu {
        f: Glu,
        up: &'a Tensor,
    },
}

/// What happens to a product's result before it is stored.
#[derive(Clone, Default)]
struct Epilogue<'a> {
    addend: Option<Addend<'a>>,
    /// The product is the gate, and this is the matrix of `up`.
    glu: Option<(Glu, &'a Tensor)>,
    rope: Option<Rotation<'a>>,
    /// A `set_rows`, and its ids.
    scatter: Option<(&'a Node, &'a Tensor)>,
}

/// An f32 tensor with contiguous rows, `pitch` values apart.
#[derive(Clone, Copy)]
struct Addend<'a> {
    tensor: &'a Tensor,
    pitch: usize,
    /// It has a row for each expert, not for each row of the result.
    per_expert: bool,
}

/// A `rope` of adjacent pairs.
#[derive(Clone)]
struct Rotation<'a> {
    positions: &'a Tensor,
    factors: Option<&'a Tensor>,
    head_len: usize,
    dims: usize,
    base: f32,
    freq_scale: f32,
}

/// The codes of shaders/vulkan/mul_mat/glu.glsl, where 0 is none.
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

    /// How many matrices of w it goes through, at most.
    fn matrices(&self) -> usize {
        if self.ids.is_some() { self.w.shape[0].max(1) } else { self.result_rows() / self.n() }
    }

    /// The rows of the result in one batch.
    fn n(&self) -> usize {
        match self.ids {
            Some(ids) => ids.len(),
            None => self.x.shape[self.x.rank() - 2 + usize::from(self.outer)],
        }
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

/// The kernel of products that share their x.
fn products(prologue: Prologue, products: &[Product], caps: &Caps) -> Selection {
    let on_processor = products.iter().any(|product| software::takes(product, caps));
    if !on_processor && products.iter().all(matvec::takes) {
        return matvec::select(prologue, products, caps);
    }
    let only_adds = |Epilogue { glu, rope, scatter, .. }: &Epilogue| {
        glu.is_none() && rope.is_none() && scatter.is_none()
    };
    require(products.iter().all(|product| only_adds(&product.epilogue)))?;
    match (prologue, products) {
        _ if !on_processor && products.iter().all(|product| coopmat::takes(product, caps)) => {
            coopmat::select(prologue, products, caps)
        }
        (Prologue::None, [product]) if on_processor => software::select(product, caps),
        (Prologue::None, [product]) => tiled::select(product, caps),
        _ => Err(Refusal::NoKernel),
    }
}

/// The kernel of one `mul_mat`, `mul_mat_id` or `out_prod`.
pub fn select(node: &Node, caps: &Caps) -> Selection {
    products(Prologue::None, &[Product::of(node).ok_or(Refusal::NoKernel)?], caps)
}

/// `get_rows` from a matrix that was packed for its products.
pub fn packed_rows(table: &Tensor, ids: &Tensor, out: &Tensor) -> Selection {
    let (&[rows, len], &[count]) = (&table.shape[..], &ids.shape[..]) else {
        return Err(Refusal::because("a packed table takes only one list of ids"));
    };
    Ok(Dispatch::new(&shaders::MUL_MAT_PACKED_ROWS, count * (len / 8).div_ceil(Dispatch::THREADS))
        .constants([table.dtype.code(), ids.dtype.code()])
        .read(table)
        .read(ids)
        .write(out)
        .uints([rows, len, pack::band_bytes(table), stride(ids, 0)])
        .operations(out.len() * 64)
        .into())
}
