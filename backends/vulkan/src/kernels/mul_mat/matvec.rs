//! Products with a few rows of x: the host's side of shaders/vulkan/mul_mat/matvec.glsl.

use opdock_sdk::Refusal;
use opdock_shaders::{self as shaders, Shader};

use super::{Product, Prologue};
use crate::dispatch::{Dispatch, Selection};
use crate::driver::adapter::Caps;
use crate::kernels::operand::{Access, Operand, dtype_code, stride};
use crate::kernels::rope::frequencies;
use crate::pack;

/// The most rows of x in a batch.
const MAX_COLUMNS: usize = 8;
/// A longer K is better split among workgroups, which the tiled kernels do.
const MAX_K: usize = 1 << 16;
/// A w of so few rows would leave tiles almost empty. If they are long enough to keep a workgroup
/// busy, each row of x is a batch of its own.
const FEW_ROWS: usize = 8;
const FEW_ROWS_MIN_K: usize = 256;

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
        None if x.rank() == 2 && product.n() > MAX_COLUMNS => {
            (product.n(), product.n(), [0, stride(x, 1)])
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
        None if product.n() <= MAX_COLUMNS => true,
        None => x.rank() == 2 && product.m() <= FEW_ROWS && product.k() >= FEW_ROWS_MIN_K,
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

/// What differs between the two shaders.
struct Arithmetic {
    shader: &'static Shader,
    piece_len: usize,
    /// The shared memory for a piece of one column.
    staged_bytes: usize,
    rows: usize,
    /// The pieces that a thread has on their way at once. More would cost it too many registers.
    in_flight: usize,
    /// A workgroup stages x once for all its tiles, but long ones leave cores idle at the end.
    max_tiles: usize,
}

static INTEGER: Arithmetic = Arithmetic {
    shader: &shaders::MUL_MAT_MATVEC_INTEGER,
    piece_len: pack::UNIT,
    staged_bytes: 48,
    rows: pack::BAND_ROWS,
    in_flight: 2,
    max_tiles: 4,
};
static FLOAT: Arithmetic = Arithmetic {
    shader: &shaders::MUL_MAT_MATVEC_FLOAT,
    piece_len: 8,
    staged_bytes: 32,
    rows: 8,
    in_flight: 8,
    max_tiles: 1,
};

/// About how many of these threads a core holds at once.
const RESIDENT_THREADS: usize = 1024;
impl Tiling {
    /// Aims at one wave of workgroups over `all_rows`: a second would wait out the memory's
    /// latency again.
    fn new(
        arithmetic: &Arithmetic,
        product: &Product,
        all_rows: usize,
        columns: usize,
        caps: &Caps,
    ) -> Self {
        let Arithmetic { piece_len, staged_bytes, rows, in_flight, max_tiles, .. } = *arithmetic;
        let matrices = 1 + usize::from(product.epilogue.glu.is_some());
        let (pieces, tile_count) = (product.k().div_ceil(piece_len), all_rows.div_ceil(rows));
        let mut unroll = if columns > 4 { 1 } else { in_flight / matrices };
        let to_fill = 1 << (caps.cores * RESIDENT_THREADS / tile_count).max(256).ilog2();
        let least = if caps.software { Dispatch::THREADS } else { 256 };
        let with_work = (rows * pieces.div_ceil(unroll)).next_power_of_two().max(least);
        let mut threads = with_work.min(to_fill).min(caps.max_threads);

        // For each column: a chunk of x, every thread's sums, and room for its squares.
        let fits = |threads: usize, chunk: usize| {
            columns * (chunk * staged_bytes + 4 * matrices * threads + threads) <= caps.shared_bytes
        };

        while !fits(threads, threads / rows * unroll) {
            if unroll > 1 { unroll /= 2 } else { threads /= 2 }
        }
        // Short rows all get one size of chunk, and so share a pipeline.
        let mut chunk = threads / rows * unroll;
        while chunk < pieces.max(128) && fits(threads, 2 * chunk) {
            chunk *= 2;
        }
        let tiles = (tile_count * threads).div_ceil(caps.cores * RESIDENT_THREADS).min(max_tiles);
        Self { threads, rows, unroll, chunk, tiles }
    }

    /// For several columns of rounded x. Staging them is much of the work, so a core gets few
    /// workgroups, with as many rows as that takes.
    fn tall(product: &Product, all_rows: usize, columns: usize, caps: &Caps) -> Option<Self> {
        let matrices = 1 + usize::from(product.epilogue.glu.is_some());
        let pieces = product.k().div_ceil(INTEGER.piece_len);
        let threads = caps.max_threads.min(512);
        let groups = caps.cores * 512 / threads;
        // Each result needs a thread to finish it.
        let rows = all_rows.div_ceil(groups).next_power_of_two();
        let rows = rows.clamp(INTEGER.rows, threads / MAX_COLUMNS);
        let fits = |chunk: &usize| {
            columns * (chunk * INTEGER.staged_bytes + 4 * matrices * threads + threads / 4)
                <= caps.shared_bytes
        };
        let chunks = std::iter::successors(Some(threads / rows), |chunk| Some(2 * chunk));
        let chunk =
            chunks.take_while(|chunk| *chunk < 2 * pieces.max(128) && fits(chunk)).last()?;
        let tiles = all_rows.div_ceil(rows * groups).min(INTEGER.max_tiles);
        Some(Self { threads, rows, unroll: 1, chunk, tiles })
    }
}

/// A dispatch for each product. They run side by side.
pub fn select(prologue: Prologue, products: &[Product], caps: &Caps) -> Selection {
    let rows_read = |product: &Product| product.m() * batches(product).map_or(0, |all| all.count);
    let all_rows = products.iter().map(rows_read).sum();
    products.iter().map(|product| dispatch(prologue, product, all_rows, caps)).collect()
}

fn dispatch(
    prologue: Prologue,
    product: &Product,
    all_rows: usize,
    caps: &Caps,
) -> Result<Dispatch, Refusal> {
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

    let rounds_x = w.tensor.dtype.is_block() && caps.integer_dot && !product.precise;
    let arithmetic = if rounds_x { &INTEGER } else { &FLOAT };
    let room = columns.next_power_of_two();
    let is_tall = rounds_x && columns > 1 && w.access == Access::Packed;
    let tall = is_tall.then(|| Tiling::tall(product, all_rows, room, caps)).flatten();
    let Tiling { threads, rows, unroll, chunk, tiles } =
        tall.unwrap_or_else(|| Tiling::new(arithmetic, product, all_rows, room, caps));
    let ids = experts.or(scatter.map(|(_, ids)| ids));
    let (id_pitch, id_limit) = match scatter {
        Some((_, ids)) => (stride(ids, 0), out.rows()),
        None => (experts.map_or(0, |ids| stride(ids, 1)), w.tensor.shape[0]),
    };
    // The matrices of a stack are read as one, even if each has a single row.
    let w_pitch =
        if w.access != Access::Packed && m == 1 { w.tensor.dtype.row_bytes(k) } else { w.pitch() };
    let positions = rope.map(|rope| rope.positions);
    // Each with its first bit, as matvec_input.glsl reads them.
    let small_fields = [
        (0, tiles),
        (3, columns),
        (7, x.form()),
        (14, out.dtype.code() as usize),
        (19, ids.map_or(0, |ids| ids.dtype.code() as usize)),
        (24, epilogue.glu.map_or(0, |(f, _)| f as usize)),
        (26, epilogue.addend.is_some_and(|addend| addend.per_expert).into()),
    ];
    let inner_batches = if batched { batches.inner } else { 0 };
    Ok(Dispatch::new(arithmetic.shader, batches.count * m.div_ceil(rows * tiles))
        .threads(threads)
        .constants(w.constants())
        .constants(x.activation_constants())
        .constants([room, rows, unroll, chunk].map(|size| size as u32))
        .constants([dtype_code(gain), 1 + u32::from(up.is_some()), dtype_code(positions)])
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
        .uints([inner_batches, batches.pitches[0], batches.pitches[1], id_pitch, id_limit])
        .uint(small_fields.iter().map(|(first, value)| value << first).sum())
        .float(eps)
        .operations(16 * batches.count * m * k)
        .blames(scatter.map_or(product.node, |(node, _)| node)))
}
