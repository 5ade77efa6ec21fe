//! A subgraph as launches whose arguments are ready, recorded once as CUDA graphs.

use std::ops::Range;
use std::sync::Arc;

use opdock_sdk::{Buffers, Cancel, Error, Group, Result, Timing};

use crate::compiler::Functions;
use crate::driver::adapter::Caps;
use crate::driver::context::Function;
use crate::driver::memory::Buffer;
use crate::driver::stream::{Graph, Grid, Stream};
use crate::launch::{Header, Kernel, Launch, Memory};
use crate::schedule::{Footprint, Order, is_settled, orders};

/// The most operations, for each of the device's cores, between two polls for cancellation. A slow
/// core does them in half a second.
const OPERATIONS_PER_CORE: usize = 64 << 30;
/// Moving a byte takes about as long as this many operations.
const OPERATIONS_PER_BYTE: usize = 16;

struct Bound {
    function: Arc<Function>,
    grid: Grid,
    argument: Vec<u8>,
    /// The index of its group in the subgraph.
    group: usize,
}

/// Consecutive launches that are submitted together.
struct Piece {
    launches: Range<usize>,
    graph: Option<Graph>,
}

/// A word of the host's memory: zero, or the number of the node that met a bad index.
pub struct ErrorWord {
    page: Arc<Buffer>,
    offset: usize,
}

impl ErrorWord {
    /// Pinning memory is slow, so words come by the page.
    pub fn page(stream: &Stream) -> Result<Vec<Self>> {
        let page = Arc::new(Buffer::pinned(&stream.context, 4096)?);
        Ok((0..page.len).step_by(4).map(|offset| Self { page: page.clone(), offset }).collect())
    }

    /// Reads it and clears it. No run that uses it may be under way.
    fn take(&mut self) -> u32 {
        let start = self.page.host_pointer().expect("the page is pinned");
        // SAFETY: the word is aligned, inside the page, and this value's alone.
        unsafe { start.add(self.offset).cast().replace(0) }
    }
}

pub struct Executable {
    pieces: Vec<Piece>,
    launches: Vec<Bound>,
    overlap: bool,
    pub error_word: ErrorWord,
    culprits: Vec<String>,
    _counters: Option<Buffer>,
}

fn counter_bytes(launch: &Launch) -> usize {
    let spans = launch.fields.accesses.iter().map(|access| &access.span);
    let own = spans.filter(|span| span.memory == Memory::Counters);
    own.map(|span| span.bytes.end).max().unwrap_or(0)
}

fn footprint(launch: &Launch, base: impl Fn(Memory) -> u64, caps: &Caps) -> Footprint {
    let blocks: usize = launch.grid.blocks.iter().product();
    let is_small = blocks * 8 <= caps.cores && launch.grid.shared_bytes == 0;
    let mut footprint = Footprint { is_small, ..Footprint::default() };
    for access in &launch.fields.accesses {
        let (base, bytes) = (base(access.span.memory), &access.span.bytes);
        let list = if access.writes { &mut footprint.writes } else { &mut footprint.reads };
        list.push(base + bytes.start as u64..base + bytes.end as u64);
    }
    footprint
}

/// Cuts the launches into pieces of bounded time.
fn pieces<'a>(launches: impl Iterator<Item = &'a Launch>, caps: &Caps) -> Vec<Piece> {
    let (mut pieces, mut spent) = (Vec::<Piece>::new(), 0usize);
    for (index, launch) in launches.enumerate() {
        let bytes: usize =
            launch.fields.accesses.iter().map(|access| access.span.bytes.len()).sum();
        let cost = launch.operations.max(bytes * OPERATIONS_PER_BYTE);
        spent = spent.saturating_add(cost);
        match pieces.last_mut() {
            Some(piece) if spent <= OPERATIONS_PER_CORE * caps.cores => piece.launches.end += 1,
            _ => {
                pieces.push(Piece { launches: index..index + 1, graph: None });
                spent = cost;
            }
        }
    }
    pieces
}

impl Executable {
    pub fn new(
        stream: &Stream,
        functions: &mut Functions,
        kernels: &[(&Group, Kernel)],
        buffers: &Buffers<Buffer>,
        mut error_word: ErrorWord,
        caps: &Caps,
        cancel: Cancel,
    ) -> Result<Self> {
        // Each launch with its group's index, and where its counters start.
        let (mut launches, mut all_counters) = (Vec::new(), 0);
        for (group, (_, kernel)) in kernels.iter().enumerate() {
            for launch in kernel.launches.iter().filter(|launch| !launch.is_empty()) {
                launches.push((launch, group, all_counters as u64));
                all_counters += counter_bytes(launch);
            }
        }
        let functions = functions
            .get(&Vec::from_iter(launches.iter().map(|(launch, ..)| launch.program())), cancel)?;
        let counters = (all_counters > 0)
            .then(|| Buffer::on_device(&stream.context, all_counters))
            .transpose()?;

        let address = |buffer: Option<&Buffer>| buffer.map_or(0, |buffer| buffer.address);
        let base = |index: usize, memory| {
            let (_, group, counters_at) = launches[index];
            let scratch = kernels[group].0.scratch;
            match memory {
                Memory::Tensor { buffer, .. } => address(buffers.get(buffer)),
                Memory::Scratch => address(buffers.get(scratch.buffer)) + scratch.offset as u64,
                Memory::Counters => address(counters.as_ref()) + counters_at,
            }
        };
        let footprint =
            |index: usize| footprint(launches[index].0, |memory| base(index, memory), caps);
        let footprints = Vec::from_iter((0..launches.len()).map(footprint));
        let orders = match caps.overlap {
            true => orders(&footprints),
            false => vec![Order::Leads; launches.len()],
        };

        let (mut bound, mut culprits) = (Vec::new(), Vec::new());
        for (index, (&(launch, group, _), function)) in launches.iter().zip(functions).enumerate() {
            let header = Header {
                error_word: error_word.page.address + error_word.offset as u64,
                culprit: culprits.len() as u32 + 1,
                order: orders[index] as u32,
            };
            culprits.extend(launch.blamed.iter().cloned());
            culprits.push(kernels[group].0.nodes[0].to_string());
            let is_settled = |bytes| is_settled(&footprints[..index], &orders, bytes);
            let argument = launch.argument(header, |memory| base(index, memory), is_settled)?;
            bound.push(Bound { function, grid: launch.grid, argument, group });
        }
        // No failure comes after this, to free the counters under it.
        counters.iter().try_for_each(|counters| stream.clear(counters))?;
        error_word.take();
        Ok(Self {
            pieces: pieces(launches.iter().map(|&(launch, ..)| launch), caps),
            launches: bound,
            overlap: caps.overlap,
            error_word,
            culprits,
            _counters: counters,
        })
    }

    /// Queues launches. The first waits for all that came before it.
    fn queue(&self, stream: &Stream, launches: &[Bound]) -> Result<()> {
        launches.iter().enumerate().try_for_each(
            |(index, Bound { function, grid, argument, .. })| {
                // SAFETY: the argument was made with the function's declaration. The host keeps the
                // buffers alive for as long as the executable, which owns the rest, and sources stay
                // inside the spans that kernels declare.
                unsafe { stream.launch(function, *grid, argument, self.overlap && index > 0) }
            },
        )
    }

    /// Makes a graph of each piece that has more than one launch.
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        for index in 0..self.pieces.len() {
            let launches = &self.launches[self.pieces[index].launches.clone()];
            if launches.len() > 1 {
                self.pieces[index].graph = Some(stream.record(|| self.queue(stream, launches))?);
            }
        }
        Ok(())
    }

    /// Starts the work. Between pieces it waits, so that it can be cancelled.
    pub fn run(&mut self, stream: &Stream, cancel: Cancel) -> Result<()> {
        for (index, piece) in self.pieces.iter().enumerate() {
            if index > 0 {
                stream.wait()?;
            }
            if let Err(cancelled) = cancel.check() {
                self.error_word.take();
                return Err(cancelled);
            }
            let queued = match &piece.graph {
                // SAFETY: as in `queue`.
                Some(graph) => unsafe { stream.replay(graph) },
                None => self.queue(stream, &self.launches[piece.launches.clone()]),
            };
            if queued.is_err() {
                // No `wait` follows a failed run, and earlier launches may have started.
                let _ = self.wait(stream);
                return queued;
            }
        }
        Ok(())
    }

    /// Blocks until the run has ended, and reports its bad index.
    pub fn wait(&mut self, stream: &Stream) -> Result<()> {
        stream.wait()?;
        match self.error_word.take().checked_sub(1) {
            Some(culprit) => Err(Error::bad_index(&self.culprits[culprit as usize])),
            None => Ok(()),
        }
    }

    /// Runs once, with an event after each group. Groups then do not overlap.
    pub fn timings(&mut self, stream: &Stream) -> Result<Vec<Timing>> {
        let (mut events, mut groups) = (vec![stream.mark()?], Vec::new());
        let queued = self.launches.chunk_by(|a, b| a.group == b.group).try_for_each(|launches| {
            self.queue(stream, launches)?;
            groups.push(launches[0].group);
            stream.mark().map(|event| events.push(event))
        });
        queued.and(self.wait(stream))?;
        let timing = |(index, group): (usize, usize)| {
            Ok(Timing {
                groups: group..group + 1,
                start: events[index].seconds_since(&events[0])?,
                seconds: events[index + 1].seconds_since(&events[index])?,
            })
        };
        groups.into_iter().enumerate().map(timing).collect()
    }
}
