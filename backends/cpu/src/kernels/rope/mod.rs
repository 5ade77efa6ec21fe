//! `rope`, and the work around it that also goes head by head:
//!
//! ```text
//! x → [rms_norm → mul] → [rope] → [set_rows]
//! ```
//!
//! One step runs several such chains, such as a layer's queries, keys and values. A task takes
//! some tokens through all of them, so each token's angles are computed once.

mod angles;

pub use angles::Rotation;
use angles::{Angles, Rope};
use opdock_sdk::{Refusal, Tensor};

use super::Kernel;
use super::movement::SKIPPED;
use super::rows::norm::{Norm, rescale};
use super::rows::sums::total;
use super::tiles::Tiles;
use crate::pool::{BadIndex, Tasks};
use crate::program::Program;
use crate::scratch::Scratch;
use crate::simd::Simd;
use crate::view::{Row, View};

/// What happens to each head, which is a row of `x`.
#[derive(Clone, Copy)]
pub struct Chain<T> {
    pub x: T,
    /// The `eps` of an `rms_norm`, and the gain that follows it.
    pub norm: Option<(f32, T)>,
    /// Whether the step's rotation applies.
    pub rotates: bool,
    /// Picks rows of `out`, each of which holds one head or several.
    pub ids: Option<T>,
    /// The result; with `ids`, the whole table.
    pub out: T,
}

/// Adds `rope`.
pub fn select(
    x: &Tensor,
    rotation: Rotation,
    out: &Tensor,
    program: &mut Program,
) -> Result<(), Refusal> {
    chains(&[Chain { x, norm: None, rotates: true, ids: None, out }], Some(rotation), program)
}

/// Adds one step for chains that read nothing that any of them writes. With a rotation, each has
/// a whole number of heads for every token; without, there is one chain.
pub fn chains(
    chains: &[Chain<&Tensor>],
    rotation: Option<Rotation>,
    program: &mut Program,
) -> Result<(), Refusal> {
    let tokens = rotation.map_or(chains[0].x.rows(), |rotation| rotation.positions.len());
    let values: usize = chains.iter().map(|chain| chain.x.len()).sum();
    let view = |tensor| program.view(tensor);
    let bind = |chain: &Chain<_>| Chain {
        x: view(chain.x),
        norm: chain.norm.map(|(eps, gain)| (eps, view(gain))),
        rotates: chain.rotates,
        ids: chain.ids.map(view),
        out: view(chain.out),
    };
    program.push(Heads {
        chains: chains.iter().map(bind).collect(),
        rope: rotation.map(|rotation| Rope::new(rotation, program)),
        tokens,
        tiles: Tiles::whole_rows(tokens, values / tokens),
        width: chains.iter().map(|chain| chain.x.row_len()).max().unwrap_or(0),
    });
    Ok(())
}

impl Chain<View> {
    /// Where a head goes, counting heads through all tokens; nowhere if its id is skipped.
    #[inline(always)]
    fn destination(&self, head: usize) -> Result<Option<Row>, BadIndex> {
        let Some(ids) = &self.ids else { return Ok(Some(self.out.row(head))) };
        let (ids, width) = (ids.row(0), self.x.row_len());
        let (pick, column) = (head * width / self.out.row_len(), head * width % self.out.row_len());
        if ids.int(pick) == SKIPPED {
            return Ok(None);
        }
        Ok(Some(self.out.row(ids.index(pick, self.out.shape[0])?).part(column, width)))
    }
}

struct Heads {
    chains: Vec<Chain<View>>,
    rope: Option<Rope>,
    tokens: usize,
    /// Each row is a token.
    tiles: Tiles,
    /// The values in the widest head.
    width: usize,
}

// SAFETY: a task writes its own tokens' rows, or those of their ids, and no chain reads what one
// writes. Equal ids make two tasks write one row, which `set_rows` leaves unspecified.
unsafe impl Kernel for Heads {
    fn tasks(&self) -> usize {
        self.tiles.count()
    }

    fn scratch(&self) -> usize {
        self.rope.as_ref().map_or(0, Rope::scratch) + 4 * Scratch::bytes::<f32>(self.width)
    }

    #[inline(always)]
    fn run<S: Simd>(&self, s: S, tasks: &mut Tasks, mut scratch: Scratch) -> Result<(), BadIndex> {
        let mut angles = self.rope.as_ref().map(|rope| Angles::new(rope, &mut scratch));
        let [input, gains, normed, output] = [(); 4].map(|()| scratch.take::<f32>(self.width));
        for token in self.tiles.rows(tasks) {
            if let Some(angles) = &mut angles {
                angles.aim(s, token);
            }
            for chain in &self.chains {
                let heads = chain.x.rows() / self.tokens;
                for head in token * heads..(token + 1) * heads {
                    let Some(out) = chain.destination(head)? else { continue };
                    let mut values = chain.x.row(head).all_floats(s, input);
                    if let Some((eps, gain)) = &chain.norm {
                        let normed = &mut normed[..values.len()];
                        normalize(values, *eps, gain.row(0).all_floats(s, gains), normed);
                        values = normed;
                    }
                    match angles.as_ref().filter(|_| chain.rotates) {
                        Some(angles) => out.produce(
                            s,
                            output,
                            #[inline(always)]
                            |out| angles.rotate(s, values, out),
                        ),
                        None => out.write(s, 0, values),
                    }
                }
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn normalize(values: &[f32], eps: f32, gains: &[f32], out: &mut [f32]) {
    rescale(values, 0.0, Norm::Rms.scale(total(values, |x| x * x), values.len(), eps), out);
    for (out, gain) in out.iter_mut().zip(gains) {
        *out *= gain;
    }
}
