//! The child's side: it loads one plugin, and makes the calls that its parent asks for.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use opdock_sdk::{BufferId, Cancel, Error, Result};
use serde::Serialize;

use super::FLAG;
use super::protocol::{self, Hello, Request, VERSION};
use crate::platform::{self, SharedMemory, Socket};
use crate::registry::backend::{Backend, Handle};
use crate::registry::local::Local;
use crate::registry::{HostPages, log};

/// A driver's aligned allocations scatter free blocks, and the host cannot trim its child's heap.
const REQUESTS_PER_TRIM: usize = 4096;

/// If this process was started as a [`Helper`](super::Helper), serves its parent and then exits.
/// Otherwise it returns at once. Call it first in `main`.
pub fn serve_if_asked(arguments: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>) {
    if arguments.into_iter().last().is_none_or(|last| last.as_ref() != FLAG) {
        return;
    }
    platform::end_with_parent();
    let Err(error) = serve();
    leave(error)
}

/// The parent closes the socket when it is done, and reports anything else itself.
fn leave(error: io::Error) -> ! {
    std::process::exit((error.kind() != io::ErrorKind::UnexpectedEof).into())
}

fn serve() -> io::Result<std::convert::Infallible> {
    let mut socket = platform::socket_from_parent()?;
    let hello: Hello = protocol::receive(&mut socket)?;
    log::hold(hello.log_level);
    let opened = match hello.version == VERSION {
        true => SharedMemory::open(&hello.flag)
            .map_err(|error| format!("its helper cannot share the host's memory: {error}"))
            .and_then(|flag| Ok((flag, Local::open(Path::new(&hello.library))?))),
        false => {
            Err(format!("its helper has opdock {VERSION}, and the host has {}", hello.version))
        }
    };
    let manifest = opened.as_ref().map(|(_, plugin)| plugin.manifest()).map_err(Error::internal);
    reply(&mut socket, manifest)?;
    let (flag, plugin) = opened.map_err(io::Error::other)?;
    let mut server =
        Server { plugin, socket, staging: None, shared: HashMap::new(), open_devices: 0 };
    loop {
        let answered = (0..REQUESTS_PER_TRIM).try_for_each(|_| {
            let request = protocol::receive(&mut server.socket)?;
            server.answer(request, Cancel(flag.word()))
        });
        if let Err(error) = answered {
            // A parent that has died has left its devices open, and they must not outlive the plugin.
            if server.open_devices == 0 {
                drop(server);
            }
            leave(error);
        }
        platform::trim_heap();
    }
}

fn reply<T: Serialize>(socket: &mut Socket, outcome: Result<T>) -> io::Result<()> {
    protocol::send(socket, &(log::take_held(), outcome))
}

struct Server {
    plugin: Local,
    socket: Socket,
    staging: Option<SharedMemory>,
    shared: HashMap<(Handle, BufferId), SharedMemory>,
    open_devices: usize,
}

impl Server {
    fn answer(&mut self, request: Request, cancel: Cancel) -> io::Result<()> {
        use Request::*;
        let Self { plugin, socket, staging, shared, open_devices } = self;
        let open = |path: &Path| SharedMemory::open(path).map_err(Error::out_of_memory);
        match request {
            Load(options) => reply(socket, plugin.load(&options)),
            ListDevices => reply(socket, plugin.list_devices()),
            Open(index, options) => {
                reply(socket, plugin.open(index, &options).inspect(|_| *open_devices += 1))
            }
            Close(device) => {
                plugin.close(device);
                *open_devices -= 1;
                reply(socket, Ok(()))
            }
            Stage(path) => reply(socket, open(&path).map(|memory| *staging = Some(memory))),
            Allocate(device, size, usage) => {
                reply(socket, plugin.allocate(device, size, usage).map(|new| new.buffer))
            }
            Share(device, path) => {
                let imported = open(&path).and_then(|memory| {
                    let bytes = std::ptr::slice_from_raw_parts(memory.start(), memory.len());
                    let (pages, _) = HostPages::around(bytes, platform::page_size(), false, None);
                    let buffer = plugin.import(device, &pages)?;
                    shared.insert((device, buffer), memory);
                    Ok(buffer)
                });
                reply(socket, imported)
            }
            Free(device, buffer) => {
                plugin.free(device, buffer);
                shared.remove(&(device, buffer));
                reply(socket, Ok(()))
            }
            Write(at, len) => reply(socket, plugin.write(at, staged(staging, len))),
            Read(at, len) => reply(socket, plugin.read(at, staged(staging, len))),
            StartRead(at, len) => reply(socket, plugin.start_read(at, len)),
            FinishRead(device, ticket, len) => {
                reply(socket, plugin.finish_read(device, ticket, staged(staging, len)))
            }
            Pack(device, constant, first_row, len) => {
                reply(socket, plugin.pack(device, &constant, first_row, staged(staging, len)))
            }
            Supports(device, node) => reply(socket, plugin.supports(device, &node)),
            Prepare(device, nodes) => reply(socket, plugin.prepare(device, &nodes)),
            ChoosePacking(device, constant, consumers) => {
                let consumers = Vec::from_iter(consumers.iter().map(|node| &**node));
                reply(socket, plugin.choose_packing(device, &constant, &consumers))
            }
            Rates(device) => reply(socket, plugin.rates(device)),
            Seconds(device, node) => reply(socket, plugin.seconds(device, &node)),
            Infer(node) => reply(socket, plugin.infer(&node)),
            Decompose(node) => reply(socket, plugin.decompose(&node)),
            Compile(device, subgraph) => reply(socket, plugin.compile(device, &subgraph, cancel)),
            Run(device, executable) => reply(socket, plugin.run(device, executable, cancel)),
            Wait(device, executable) => reply(socket, plugin.wait(device, executable)),
            Profile(device, executable, mode) => {
                reply(socket, plugin.profile(device, executable, mode, cancel))
            }
            DropExecutable(device, executable) => {
                plugin.drop_executable(device, executable);
                reply(socket, Ok(()))
            }
        }
    }
}

fn staged(staging: &mut Option<SharedMemory>, len: usize) -> &mut [u8] {
    &mut staging.as_mut().expect("the host stages memory before it uses any").bytes()[..len]
}
