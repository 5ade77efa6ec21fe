//! Where a constant or state lives, and how it gets there.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use opdock_sdk::{Packing, Role, Tensor};

use super::{GUARD_BYTE, Guard, Region};
use crate::{Constant, Data, Error, Result, State, TensorType, lock};

/// Weights are loaded in pieces of about this size, so that few of a file's pages are resident at
/// once, and progress and cancellation are prompt.
const LOAD_CHUNK: usize = 8 << 20;

/// A tensor that stays on a device from run to run.
#[derive(Clone)]
pub enum Resident {
    Constant(Constant),
    State(State),
}

impl Resident {
    pub fn identity(&self) -> usize {
        match self {
            Self::Constant(constant) => constant.identity(),
            Self::State(state) => state.identity(),
        }
    }

    pub fn role(&self) -> Role {
        match self {
            Self::Constant(_) => Role::Constant,
            Self::State(_) => Role::State,
        }
    }

    fn source(&self) -> Option<&Constant> {
        match self {
            Self::Constant(constant) => Some(constant),
            Self::State(state) => state.initial(),
        }
    }
}

/// A resident's place on one device. State has one; a constant has another only where a plan's
/// device cannot use the first.
pub struct Home {
    pub name: String,
    /// The device's position in the workspace.
    pub device: usize,
    pub region: Region,
    pub packing: Option<Packing>,
    /// Whether a better device had no room for it.
    pub spilled: bool,
    pub guards: Vec<Guard>,
    pub resident: Resident,
    pub loaded: Mutex<bool>,
    pub poisoned: AtomicBool,
}

impl Home {
    /// The bytes that `load` has still to read.
    pub fn unloaded_bytes(&self) -> usize {
        self.resident.source().filter(|_| !*lock(&self.loaded)).map_or(0, |source| source.bytes())
    }

    /// Brings the initial values here, once. `advance` hears of each piece, and may stop it.
    pub fn load(&self, advance: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        let mut loaded = lock(&self.loaded);
        if !*loaded {
            self.guards.iter().try_for_each(|guard| guard.region.fill(GUARD_BYTE))?;
            self.resident.source().map_or(Ok(()), |source| self.store(source, advance))?;
            *loaded = true;
        }
        Ok(())
    }

    pub fn reset(&self) -> Result<()> {
        if *lock(&self.loaded) {
            match self.resident.source() {
                Some(source) => self.store(source, &mut |_| Ok(()))?,
                None => self.region.fill(0)?,
            }
        }
        self.poisoned.store(false, Ordering::Relaxed);
        Ok(())
    }

    pub fn overwrite(&self, bytes: &[u8]) -> Result<()> {
        let written = self.region.buffer()?.write(self.region.offset, bytes);
        self.poisoned.store(written.is_err(), Ordering::Relaxed);
        written
    }

    pub fn poison(&self) {
        self.poisoned.store(true, Ordering::Relaxed);
    }

    pub fn check_poison(&self) -> Result<()> {
        if self.poisoned.load(Ordering::Relaxed) {
            Err(Error::Poisoned(self.name.clone()))
        } else {
            Ok(())
        }
    }

    fn store(&self, source: &Constant, advance: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        let buffer = self.region.buffer()?;
        let row_bytes = source.dtype.row_bytes(source.row_len());
        let granule =
            self.packing.map_or(1, |packing| packing.row_granule.saturating_mul(row_bytes));
        let chunk = (LOAD_CHUNK / granule).max(1) * granule;
        let packed = self.packing.map(|packing| Tensor {
            role: Role::Constant,
            layout: packing.layout,
            buffer: buffer.handle(),
            offset: self.region.offset,
            ..Tensor::dense(TensorType::clone(source), 0)
        });
        for (index, piece) in source.as_bytes().chunks(chunk).enumerate() {
            let start = index * chunk;
            match &packed {
                Some(tensor) => buffer.pack(tensor, start / row_bytes, piece)?,
                None => buffer.write(self.region.offset + start, piece)?,
            }
            // Reading one page maps its neighbours too, so the piece before goes again.
            source.release(start.saturating_sub(chunk)..start + piece.len());
            advance(piece.len())?;
        }
        Ok(())
    }
}
