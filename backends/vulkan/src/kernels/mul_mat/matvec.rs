//! Products with a few rows of x: the host's side of shaders/vulkan/mul_mat/matvec.glsl.

use opdock_sdk::Refusal;
use opdock_shaders as shaders;

use super::{Product, Prologue};
use crate::dispatch::Dispatch;
use crate::driver::adapter::Caps;
use crate::kernels::operand::{Access, Operand, dtype_code, stride};
use crate::kernels::rope::frequencies;
use crate::pack;
use crate::settings::tune;

/// The most rows of x in a batch.
const MAX_COLUMNS: usize = 8;
/// A longer K is better split among workgroups, which the tiled kernels do.
const MAX_K: usize = 1 << 16;

/// The batches as (outer, inner), where the outer index or the id at both chooses the matrix.
struct Batches {
    count: usize,
    inner: usize,
    /// Of x, for a step of each index.
    pitches: [usize; 2],
}

fn batches(product: &Product) -> Option<Batches> {
    let Product { w, x, ids, .. } = product;
    let matrices: usize = w.shape[..w.rank() - 2].iter().product();
    let stacked = matrices == 1 || w.is_contiguous() && w.rows() <= u32::MAX as usize;
    let (count, inner, pitches) = match ids {
        Some(ids) if ids.has_contiguous_rows() => {
            (ids.len(), ids.row_len(), [stride(x, 2), stride(x, 1)])
        }
        None if x.shape.iter().rev().skip(3).all(|&extent| extent == 1) => {
            let count = product.result_rows() / product.n();
            (count, count / matrices, [count / matrices * stride(x, 2), stride(x, 2)])
        }
        _ => return None,
    };
    (stacked && u32::try_from(pitches[0].max(pitches[1])).is_ok()).then_some(Batches {
        count,
        inner,
        pitches,
    })
}

pub fn takes(product: &Product) -> bool {
    let Product { w, x, ids, .. } = product;
    // Each choice of an expert reads its matrix anew, which pays while few are chosen twice.
    let few = match ids {
        Some(ids) => ids.shape[0] <= MAX_COLUMNS || ids.len() <= w.shape[0],
        None => product.n() <= MAX_COLUMNS,
    };
    few && !product.outer
        && (1..=MAX_K).contains(&product.k())
        && w.has_contiguous_rows()
        && x.has_contiguous_rows()
        && batches(product).is_some()
}

/// The sizes that matvec.glsl draws.
struct Tiling {
    threads: usize,
    rows: usize,
    unroll: usize,
    chunk: usize,
    tiles: usize,
}

impl Tiling {
    /// A row has `pieces`, of which each takes `staged_bytes` of shared memory for a column.
    fn new(
        product: &Product,
        columns: usize,
        pieces: usize,
        staged_bytes: usize,
        caps: &Caps,
    ) -> Self {
        let matrices = 1 + usize::from(product.epilogue.glu.is_some());
        let all_rows = product.m() * product.result_rows() / columns;
        let quantised = staged_bytes > 32;
        let rows = if quantised { tune("ROWS", pack::BAND_ROWS) } else { tune("FROWS", 8) };
        let tile_count = all_rows.div_ceil(rows);
        let mut unroll = (tune(if quantised { "UNROLL" } else { "FUNROLL" }, 4) / matrices).max(1);
        if columns > 2 || caps.software {
            unroll = 1;
        }
        // Enough threads to keep the memory busy, if the rows are long enough to feed them.
        let wanted = caps.cores * tune("FILL", 1024) / tile_count;
        let least = (rows * columns)
            .next_power_of_two()
            .max(if caps.software { 16 } else { tune("LEAST", 256) })
            .max(caps.subgroup_size);
        let fed = rows * pieces.div_ceil(unroll);
        let mut threads = match caps.software {
            true => least,
            false => (1 << wanted.max(1).ilog2())
                .max(least)
                .min(fed.next_power_of_two().max(128))
                .min(caps.max_threads)
                .min(tune("MOST", 1024)),
        };
        let shared = |threads: usize, chunk: usize| {
            columns * (chunk * staged_bytes + 4 * matrices * threads + threads)
        };
        while shared(threads, threads / rows * unroll) > caps.shared_bytes {
            threads /= 2;
        }
        let mut chunk = threads / rows * unroll;
        while chunk < pieces && shared(threads, 2 * chunk) <= caps.shared_bytes {
            chunk *= 2;
        }
        // Workgroups beyond those that fill the device would only stage x again.
        let resident =
            caps.cores * if caps.software { 4 } else { tune("RESIDENT", 2048) / threads };
        let tiles = 1 << (product.m() / rows / resident).clamp(1, 16).ilog2();
        Self { threads, rows, unroll, chunk, tiles }
    }
}

pub fn dispatch(prologue: Prologue, product: &Product, caps: &Caps) -> Result<Dispatch, Refusal> {
    let Product { ids: experts, epilogue, out, .. } = product;
    let (w, x) = (Operand::new(product.w)?, Operand::new(&product.x)?);
    let batches = batches(product).ok_or(Refusal::Strides)?;
    let (m, k, columns) = (product.m(), product.k(), product.result_rows() / batches.count);
    let batched = batches.count > 1 || experts.is_some();
    let (gain, eps) = match prologue {
        Prologue::None => (None, 0.0),
        Prologue::Norm { gain, eps } => (Some(gain), eps),
        Prologue::Glu { .. } => {
            return Err(Refusal::because("every workgroup would compute the GLU"));
        }
    };
    let (rope, scatter) = (epilogue.rope.as_ref(), epilogue.scatter);
    if batched && (rope.is_some() || scatter.is_some()) {
        return Err(Refusal::because("a batched product neither rotates nor scatters"));
    }
    let up = epilogue.glu.map(|(_, up)| up);
    if up
        .map(Operand::new)
        .transpose()?
        .is_some_and(|up| (up.constants(), up.pitch()) != (w.constants(), w.pitch()))
    {
        return Err(Refusal::because("gate and up are stored differently"));
    }

    let (shader, tiling) = if w.tensor.dtype.is_block() && caps.integer_dot && !product.precise {
        (&shaders::MUL_MAT_MATVEC_INTEGER, Tiling::new(product, columns, k / pack::UNIT, 48, caps))
    } else {
        (&shaders::MUL_MAT_MATVEC_FLOAT, Tiling::new(product, columns, k.div_ceil(8), 32, caps))
    };
    let Tiling { threads, rows, unroll, chunk, tiles } = tiling;
    let ids = experts.or(scatter.map(|(_, ids)| ids));
    let (id_pitch, id_limit) = match scatter {
        Some((_, ids)) => (stride(ids, 0), out.rows()),
        None => (experts.map_or(0, |ids| stride(ids, 1)), w.tensor.shape[0]),
    };
    // The matrices of a stack are read as one, even if each has a single row.
    let w_pitch =
        if w.access != Access::Packed && m == 1 { w.tensor.dtype.row_bytes(k) } else { w.pitch() };
    let positions = rope.map(|rope| rope.positions);
    Ok(Dispatch::new(shader, batches.count * m.div_ceil(rows * tiles))
        .threads(threads)
        .constants(w.constants())
        .constants(x.constants())
        .constants([columns, rows, unroll, chunk, tiles].map(|size| size as u32))
        .constants([batched.into(), dtype_code(ids), scatter.is_some().into(), out.dtype.code()])
        .constants([dtype_code(gain), eps.to_bits(), epilogue.glu.map_or(0, |(f, _)| f as u32)])
        .constants([epilogue.addend.is_some().into(), dtype_code(positions)])
        .constants(rope.into_iter().flat_map(|rope| [rope.head_len as u32, rope.dims as u32]))
        .constants(
            rope.into_iter()
                .flat_map(|rope| frequencies(rope.base, rope.dims, rope.freq_scale))
                .map(f32::to_bits),
        )
        .read(w.tensor)
        .read_optional(up)
        .read(x.tensor)
        .read_optional(gain)
        .write(*out)
        .read_optional(epilogue.addend.map(|addend| addend.tensor).or(positions))
        .read_optional(rope.and_then(|rope| rope.factors))
        .read_optional(ids)
        .uints([m, k, w_pitch, x.pitch(), epilogue.addend.map_or(0, |addend| addend.pitch)])
        .uints([batches.inner, batches.pitches[0], batches.pitches[1], id_pitch, id_limit])
        .operations(16 * batches.count * m * k)
        .blames(scatter.map_or(product.node, |(node, _)| node)))
}
