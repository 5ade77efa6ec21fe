//! What the host and its child say to each other: frames of a length and a value.

use std::borrow::Cow;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use opdock_sdk::{BufferId, Node, Options, ProfileMode, Subgraph, Tensor, Usage};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::registry::backend::{Handle, Place};
use crate::registry::log::Message;

/// Both sides must be built from the same types.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// No frame is longer.
const MAX_FRAME: usize = 1 << 30;

/// The first frame. Its reply is the plugin's manifest.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub version: String,
    pub library: OsPath,
    /// The most detailed level that the host's log keeps.
    pub log_level: u32,
    /// Shared memory that starts with the cancellation flag.
    pub flag: PathBuf,
}

/// A path that need not be UTF-8.
pub type OsPath = std::ffi::OsString;

/// A call of [`Backend`](crate::registry::backend::Backend). Its reply is what that returns. A
/// length counts bytes at the start of the staging memory.
#[derive(Serialize, Deserialize)]
pub enum Request<'a> {
    Load(Cow<'a, Options>),
    ListDevices,
    Open(u32, Cow<'a, Options>),
    Close(Handle),
    /// Replaces the staging memory.
    Stage(PathBuf),
    Allocate(Handle, usize, Usage),
    /// Imports shared memory.
    Share(Handle, PathBuf),
    Free(Handle, BufferId),
    Write(Place, usize),
    Read(Place, usize),
    StartRead(Place, usize),
    FinishRead(Handle, Handle, usize),
    Pack(Handle, Cow<'a, Tensor>, usize, usize),
    Supports(Handle, Cow<'a, Node>),
    Prepare(Handle, Cow<'a, [Node]>),
    ChoosePacking(Handle, Cow<'a, Tensor>, Vec<Cow<'a, Node>>),
    Rates(Handle),
    Seconds(Handle, Cow<'a, Node>),
    Infer(Cow<'a, Node>),
    Decompose(Cow<'a, Node>),
    Compile(Handle, Cow<'a, Subgraph>),
    Run(Handle, Handle),
    Wait(Handle, Handle),
    Profile(Handle, Handle, ProfileMode),
    DropExecutable(Handle, Handle),
}

/// What the plugin has logged since the last reply, and how the call ended.
pub type Reply<T> = (Vec<Message>, opdock_sdk::Result<T>);

pub fn send(to: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(value, vec![0; 4]).map_err(io::Error::other)?;
    let len = checked(frame.len() - 4)? as u32;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    to.write_all(&frame)
}

pub fn receive<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let (mut len, mut frame) = ([0; 4], Vec::new());
    from.read_exact(&mut len)?;
    from.take(checked(u32::from_le_bytes(len) as usize)? as u64).read_to_end(&mut frame)?;
    postcard::from_bytes(&frame).map_err(io::Error::other)
}

fn checked(len: usize) -> io::Result<usize> {
    if len > MAX_FRAME {
        Err(io::Error::other(format!("a message of {len} bytes")))
    } else {
        Ok(len)
    }
}
