//! Imports, asynchronous reads and profiles, on the first Vulkan device if there is one.

use std::io::Write;
use std::ptr::NonNull;

use memmap2::{Mmap, MmapMut};
use opdock_sdk::{
    Async, BufferId, Buffers, Cancel, DType, Device, ErrorKind, Group, HostImport, HostMemory,
    Import, Node, Options, Plugin, Profile, ProfileMode, Subgraph, Tensor, TensorType, Usage,
};
use opdock_vulkan::Vulkan;

type Gpu = <Vulkan as Plugin>::Device;
type Buffer = <Gpu as Device>::Buffer;

/// Whole pages on any machine.
const BYTES: usize = 1 << 16;

/// The device, under the validation layer where that is installed, and its terms for imports.
fn open(host_import: &str) -> Option<(Gpu, Option<HostImport>)> {
    let open = |validation| {
        let options = [("validation", validation), ("host_import", host_import)];
        let options = Options(options.map(|(name, value)| (name.into(), value.into())).into());
        let plugin = Vulkan::load(&options).ok()?;
        let terms = plugin.devices().ok()?[0].buffers.host_import;
        Some((plugin.open(0, &options).unwrap(), terms))
    };
    let device = open("on").or_else(|| open("off"));
    if device.is_none() {
        assert!(std::env::var("CI").unwrap_or_default().is_empty(), "CI needs a Vulkan device");
        eprintln!("skipped: there is no Vulkan device");
    }
    device
}

/// A group for each pair, which negates one buffer into the other.
fn negations(pairs: &[(BufferId, BufferId)]) -> Subgraph {
    let ty = TensorType::new(DType::F32, [BYTES / 4]);
    let tensor = |buffer: BufferId| Tensor { buffer, ..Tensor::dense(ty.clone(), buffer.0 as u32) };
    let group = |&(x, y): &(BufferId, BufferId)| {
        let (inputs, outputs) = (vec![Some(tensor(x))], vec![tensor(y)]);
        let node =
            Node { op: "neg".into(), name: "n".into(), inputs, outputs, attrs: Default::default() };
        Group { nodes: vec![node], tag: 0, scratch: Default::default() }
    };
    Subgraph { groups: pairs.iter().map(group).collect() }
}

fn all(value: f32) -> Vec<u8> {
    value.to_le_bytes().repeat(BYTES / 4)
}

fn import(gpu: &mut Gpu, bytes: *const u8, is_file: bool) -> opdock_sdk::Result<Buffer> {
    let address = NonNull::new(bytes.cast_mut()).unwrap();
    let memory = HostMemory { address, size: BYTES, read_only: is_file, is_file_mapping: is_file };
    // SAFETY: each test's mappings outlive its buffers.
    unsafe { gpu.import(memory) }
}

#[test]
fn a_run_reads_and_writes_imported_memory_in_place() {
    let Some((mut gpu, Some(terms))) = open("on") else { return };
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&all(1.5)).unwrap();
    // SAFETY: nothing else has the file.
    let mapped = unsafe { Mmap::map(&file) }.unwrap();
    let [mut x, mut y] = [0; 2].map(|_| MmapMut::map_anon(BYTES).unwrap());
    let mut buffers = Buffers::default();
    let [from, to] = [&mut x, &mut y]
        .map(|pages| buffers.insert(import(&mut gpu, pages.as_mut_ptr(), false).unwrap(), BYTES));
    let mut run = |gpu: &mut Gpu, buffers: &Buffers<Buffer>, from| {
        let mut work = gpu.compile(&negations(&[(from, to)]), buffers, Cancel::never()).unwrap();
        gpu.run(&mut work, Cancel::never()).and_then(|()| gpu.wait(&mut work)).unwrap();
        y.iter_mut().map(std::mem::take).collect::<Vec<u8>>()
    };
    x.copy_from_slice(&all(2.0));
    assert_eq!(run(&mut gpu, &buffers, from), all(-2.0));

    match import(&mut gpu, mapped.as_ptr(), true) {
        Ok(buffer) => {
            assert!(terms.file_mappings);
            let from = buffers.insert(buffer, BYTES);
            assert_eq!(run(&mut gpu, &buffers, from), all(-1.5));
        }
        Err(error) => eprintln!("skipped a mapped file: {error}"),
    }
    let unaligned = import(&mut gpu, x[4..].as_ptr(), false);
    assert_eq!(unaligned.err().map(|error| error.kind), Some(ErrorKind::InvalidArgument));
}

#[test]
fn imports_can_be_switched_off() {
    let Some((mut gpu, terms)) = open("off") else { return };
    let pages = MmapMut::map_anon(BYTES).unwrap();
    assert_eq!(terms, None);
    let refused = import(&mut gpu, pages.as_ptr(), false);
    assert_eq!(refused.err().map(|error| error.kind), Some(ErrorKind::Unsupported));
}

#[test]
fn a_started_read_is_not_changed_by_later_writes() {
    let Some((mut gpu, _)) = open("on") else { return };
    let buffer = gpu.allocate(BYTES, Usage::Work).unwrap();
    for lens in [[5, 0, 100], [BYTES - 3, 1, 7]] {
        let reads = [0, 1, 2].map(|index| {
            gpu.write(&buffer, 0, &[index as u8 + 1; BYTES]).unwrap();
            (index, gpu.start_read(&buffer, 3, lens[index]).unwrap())
        });
        for (index, read) in reads.into_iter().rev() {
            let mut bytes = vec![0; lens[index]];
            gpu.finish_read(read, &mut bytes).unwrap();
            assert_eq!(bytes, vec![index as u8 + 1; lens[index]]);
        }
    }
}

#[test]
fn a_profile_times_groups_alone_or_as_they_overlap() {
    let Some((mut gpu, _)) = open("on") else { return };
    let mut buffers = Buffers::default();
    let [a, b, c, d] =
        [0; 4].map(|_| buffers.insert(gpu.allocate(BYTES, Usage::Work).unwrap(), BYTES));
    let graph = negations(&[(a, b), (a, c), (b, d)]);
    let mut work = gpu.compile(&graph, &buffers, Cancel::never()).unwrap();
    for (mode, value, groups) in [
        (ProfileMode::Serial, 1.0, vec![0..1, 1..2, 2..3]),
        (ProfileMode::Overlapped, 2.0, vec![0..2, 2..3]),
    ] {
        gpu.write(buffers.get(a).unwrap(), 0, &all(value)).unwrap();
        let timings = gpu.profile(&mut work, mode).unwrap();
        assert_eq!(Vec::from_iter(timings.into_iter().map(|timing| timing.groups)), groups);
        let mut result = vec![0; BYTES];
        gpu.read(buffers.get(d).unwrap(), 0, &mut result).unwrap();
        assert_eq!(result, all(value));
    }
}
