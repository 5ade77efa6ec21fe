//! Where a constant or state lives, and how it gets there.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use opdock_sdk::{Packing, Role, Tensor};

use super::{GUARD_BYTE, Guard, Loaded, Region};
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

/// How a device holds a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A copy of its bytes.
    Plain,
    /// In the plugin's own layout.
    Packed(Packing),
    /// In its mapped file, where it starts `lead` bytes past the device's alignment.
    Imported { lead: usize },
}

/// A resident's place on one device. State has one; a constant has another only where a plan's
/// device cannot use the first.
pub struct Home {
    pub name: String,
    /// The device's position in the workspace.
    pub device: usize,
    pub region: Region,
    pub form: Form,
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

    pub fn is_loaded(&self) -> bool {
        *lock(&self.loaded)
    }

    /// Brings the initial values here, once. `advance` hears of each piece, and may stop it.
    pub fn load(&self, advance: &mut dyn FnMut(usize) -> Result<()>) -> Result<Loaded> {
        let (mut loaded, mut counts) = (lock(&self.loaded), Loaded::default());
        if !*loaded {
            self.guards.iter().try_for_each(|guard| guard.region.fill(GUARD_BYTE))?;
            if let Some(source) = self.resident.source() {
                let copied = self.store(source, advance)?;
                *(if copied { &mut counts.copied } else { &mut counts.imported }) = source.bytes();
            }
            *loaded = true;
        }
        Ok(counts)
    }

    pub fn reset(&self) -> Result<()> {
        if *lock(&self.loaded) {
            match self.resident.source() {
                Some(source) => drop(self.store(source, &mut |_| Ok(()))?),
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

    pub fn salvage(&self) -> bool {
        self.poisoned.swap(false, Ordering::Relaxed)
    }

    pub fn check_poison(&self) -> Result<()> {
        if self.poisoned.load(Ordering::Relaxed) {
            Err(Error::Poisoned(self.name.clone()))
        } else {
            Ok(())
        }
    }

    /// Says whether it had to copy the bytes.
    fn store(
        &self,
        source: &Constant,
        advance: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<bool> {
        if self.region.buffer()?.imported_at().is_some() {
            return advance(source.bytes()).map(|()| false);
        }
        // The disk reads the next piece while the device takes this one.
        source.prefetch(0, LOAD_CHUNK);
        upload(&source.at_hand()?, &self.region, self.form, |piece| {
            source.prefetch(piece.end, 2 * LOAD_CHUNK);
            // Reading one page maps its neighbours too, so the piece before goes again.
            source.release(piece.start.saturating_sub(LOAD_CHUNK)..piece.end);
            advance(piece.len())
        })?;
        Ok(true)
    }
}

/// Writes a constant into a region, and tells `sent` of each piece.
pub fn upload(
    source: &Constant,
    region: &Region,
    form: Form,
    mut sent: impl FnMut(Range<usize>) -> Result<()>,
) -> Result<()> {
    let (buffer, row_bytes) = (region.buffer()?, source.dtype.row_bytes(source.row_len()));
    let granule = if let Form::Packed(packing) = form {
        packing.row_granule.saturating_mul(row_bytes)
    } else {
        1
    };
    let chunk = (LOAD_CHUNK / granule).max(1) * granule;
    for (index, piece) in source.try_as_bytes()?.chunks(chunk).enumerate() {
        let start = index * chunk;
        match form {
            Form::Plain => buffer.write(region.offset + start, piece)?,
            Form::Imported { lead } => buffer.write(region.offset + lead + start, piece)?,
            Form::Packed(Packing { layout, .. }) => {
                let plain = Tensor::dense(TensorType::clone(source), 0);
                let packed = Tensor {
                    role: Role::Constant,
                    layout,
                    buffer: buffer.handle(),
                    offset: region.offset,
                    ..plain
                };
                buffer.pack(&packed, start / row_bytes, piece)?;
            }
        }
        sent(start..start + piece.len())?;
    }
    Ok(())
}
