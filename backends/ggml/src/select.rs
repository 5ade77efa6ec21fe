//! Decides whether a device takes a node: builds its ops with no memory, and asks the backend
//! about each.

use opdock_sdk::{Node, Precision, Refusal};

use crate::adapter::Adapter;
use crate::builder::{Builder, Memory, TENSORS_PER_NODE};
use crate::kernels;
use crate::library::Context;
use crate::tables::Table;

/// ggml's backends count values in 32 bits.
const MAX_VALUES: usize = i32::MAX as usize;

/// What a node needs, whatever its indices turn out to be.
pub struct Kernel {
    pub(crate) precision: Precision,
    pub(crate) scratch: usize,
    pub(crate) tables: Vec<Table>,
}

pub fn select(adapter: &Adapter, node: &Node) -> Result<Kernel, Refusal> {
    for tensor in node.tensors() {
        if !adapter.ggml.dtypes.contains(&tensor.dtype) {
            return Err(Refusal::DType(tensor.dtype));
        } else if tensor.is_empty() {
            return Err(Refusal::because("an operand is empty"));
        } else if tensor.len() > MAX_VALUES {
            return Err(Refusal::because("an operand has over 2³¹ values"));
        }
    }
    let mut kernel = Kernel { precision: Precision::Full, scratch: 0, tables: Vec::new() };
    for irregular in [true, false] {
        let context = Context::new(&adapter.ggml.api, TENSORS_PER_NODE);
        let mut builder = Builder::new(adapter, &context, Memory::None { irregular });
        kernels::build(&mut builder, node)?;
        let sketch = builder.finish()?;
        if sketch.precision == Precision::Reduced {
            kernel.precision = Precision::Reduced;
        }
        kernel.scratch = kernel.scratch.max(sketch.scratch);
        for table in sketch.tables {
            if !kernel.tables.contains(&table) {
                kernel.tables.push(table);
            }
        }
        if !kernel.tables.iter().any(Table::shapes_the_graph) {
            break;
        }
    }
    Ok(kernel)
}
