//! ggml's tensor descriptors, and the pools that hold them.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;

use opdock_sdk::DType;

use super::api::{Api, InitParams, RawContext, RawGraph};

/// Extents or byte strides of ggml's four axes, in NumPy's order: ggml's is the reverse.
pub type Shape = [usize; 4];

/// `GGML_TYPE_I8`, which stands for plain bytes.
const BYTES: u32 = 24;

/// The start of `ggml_tensor`. No function gives these fields, so [`verify_layout`] finds them again
/// in each library.
#[repr(C)]
struct Head {
    dtype: u32,
    _buffer: *mut c_void,
    extents: Shape,
    strides: Shape,
    _op_parameters_and_flags: [i32; 18],
    _sources: [*mut c_void; 10],
    view_of: Option<RawTensor>,
}

/// `ggml_tensor *`. Whoever keeps one keeps its [`Context`] beside it, and uses it from one thread
/// at a time.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct RawTensor(NonNull<Head>);

// SAFETY: it moves between threads with its context.
unsafe impl Send for RawTensor {}

impl RawTensor {
    fn head(self) -> Head {
        // SAFETY: its context is alive, and ggml's tensor is at least as large as the head.
        unsafe { self.0.read() }
    }

    pub fn dtype(self) -> DType {
        DType::from_code(self.head().dtype).expect("kernels make only our dtypes")
    }

    pub fn shape(self) -> Shape {
        reversed(self.head().extents)
    }

    pub fn strides(self) -> Shape {
        reversed(self.head().strides)
    }

    /// Whether it has no memory of its own.
    pub fn is_view(self) -> bool {
        self.head().view_of.is_some()
    }

    /// Runs `with` while this dense tensor describes itself as so many plain bytes.
    pub fn as_bytes<R>(self, len: usize, with: impl FnOnce() -> R) -> R {
        let Head { dtype, extents, strides, .. } = self.head();
        self.describe(BYTES, [len, 1, 1, 1], [1, len, len, len]);
        let result = with();
        self.describe(dtype, extents, strides);
        result
    }

    /// The arrays are in ggml's order.
    fn describe(self, dtype: u32, extents: Shape, strides: Shape) {
        let head = self.0.as_ptr();
        // SAFETY: its context is alive, and no graph holds the tensor yet.
        unsafe { ((*head).dtype, (*head).extents, (*head).strides) = (dtype, extents, strides) };
    }
}

fn reversed([a, b, c, d]: Shape) -> Shape {
    [d, c, b, a]
}

pub fn dense_strides(dtype: DType, [_, planes, rows, len]: Shape) -> Shape {
    let row = dtype.row_bytes(len);
    [planes * rows * row, rows * row, row, dtype.block_bytes()]
}

/// A pool of descriptors, with no tensors' values. ggml aborts when one is full, so this counts.
pub struct Context<'a> {
    api: &'a Api,
    raw: RawContext,
    room: Cell<usize>,
}

impl<'a> Context<'a> {
    /// With room for so many tensors, and one graph of them all.
    pub fn new(api: &'a Api, tensors: usize) -> Self {
        // SAFETY: with no memory given, ggml allocates the pool.
        let raw = unsafe {
            let size =
                tensors * (api.tensor_overhead)() + (api.graph_overhead_custom)(tensors, false);
            (api.init)(InitParams { size, memory: std::ptr::null_mut(), no_alloc: true })
        };
        Self { api, raw, room: Cell::new(tensors) }
    }

    /// The handle, for a call that makes one tensor.
    pub fn claim(&self) -> RawContext {
        self.room.set(self.room.get().checked_sub(1).expect("a context has room for its tensors"));
        self.raw
    }

    /// A dense tensor, whose rows are whole blocks.
    pub fn tensor(&self, dtype: DType, shape: Shape) -> RawTensor {
        self.of_type(dtype.code(), shape)
    }

    pub fn bytes(&self, len: usize) -> RawTensor {
        self.of_type(BYTES, [1, 1, 1, len])
    }

    fn of_type(&self, code: u32, shape: Shape) -> RawTensor {
        let extents = reversed(shape).map(|extent| extent as i64);
        // SAFETY: the context is alive, and the extents outlive the call.
        unsafe { (self.api.new_tensor)(self.claim(), code, 4, extents.as_ptr()) }
    }

    /// A view that starts `offset` bytes into `x`, and stays inside it. ggml's own functions give
    /// only rows with no gaps, or permutations; its ops read any strides.
    pub fn view(&self, x: RawTensor, shape: Shape, strides: Shape, offset: usize) -> RawTensor {
        let dtype = x.dtype();
        // SAFETY: the context and the tensor are alive.
        let view = unsafe { (self.api.view_1d)(self.claim(), x, dtype.block_len() as i64, offset) };
        view.describe(dtype.code(), reversed(shape), reversed(strides));
        view
    }

    /// The graph that computes these tensors in this order. `tensors` is what `new` was given.
    pub fn graph(&self, tensors: usize, results: impl Iterator<Item = RawTensor>) -> RawGraph {
        // SAFETY: the pool has room for a graph of that size, and the tensors are alive.
        unsafe {
            let graph = (self.api.new_graph_custom)(self.raw, tensors, false);
            results.for_each(|result| (self.api.build_forward_expand)(graph, result));
            graph
        }
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        // SAFETY: its owner has stopped using its tensors.
        unsafe { (self.api.free)(self.raw) }
    }
}

/// Names a field of [`Head`] that this ggml keeps elsewhere.
pub fn verify_layout(api: &Api) -> Result<(), &'static str> {
    let (context, shape) = (Context::new(api, 2), [2, 3, 5, 7]);
    let tensor = context.tensor(DType::I32, shape);
    // SAFETY: the context and the tensor are alive.
    let (view, size) =
        unsafe { ((api.view_1d)(context.claim(), tensor, 1, 0), (api.tensor_overhead)()) };
    if size < size_of::<Head>() || tensor.head().dtype != DType::I32.code() {
        Err("type")
    } else if (tensor.shape(), tensor.strides()) != (shape, dense_strides(DType::I32, shape)) {
        Err("shape")
    } else if tensor.is_view() || view.head().view_of != Some(tensor) {
        Err("source")
    } else {
        Ok(())
    }
}
