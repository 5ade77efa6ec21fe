//! The vocabulary that the host and its plugins share: dtypes, block formats and ops.
//!
//! Each op is declared once, in `catalog.rs`. That declaration yields its [`Schema`], the typed
//! view [`Op`] that plugins match on, its shape rule, its method on a graph and its line in
//! docs/ops.md.
#![forbid(unsafe_code)]

mod attr;
pub mod blocks;
mod catalog;
mod declare;
mod dims;
mod dtype;
mod error;
mod manual;
mod rules;
mod schema;
mod shape;

pub use attr::{Attr, AttrKind, Attrs, PoolMode, RopePairs, UpscaleMode};
pub use catalog::{Binary, IGNORED_LABEL, Op, SCHEMAS, Unary};
pub use dims::Dims;
pub use dtype::DType;
pub use error::{OpError, nearest};
pub use manual::manual;
pub use schema::{AttrSchema, InputSchema, Schema, Update};
pub use shape::{MAX_RANK, TensorType, axis_index, slice_range};
