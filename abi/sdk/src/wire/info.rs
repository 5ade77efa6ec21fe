//! Descriptors of options and devices.

use opdock_abi::{self as abi, Slice, Str};

use super::{Bump, Code, Wire, copy_all, lend_all};
use crate::{BufferInfo, DeviceInfo, DeviceKind, Heap, HostImport, Options, Result};

impl Wire for Options {
    type Raw = Slice<abi::OptionValue>;

    fn lend(&self, arena: &Bump) -> Self::Raw {
        let values = (self.0.iter())
            .map(|(name, value)| abi::OptionValue { name: Str::of(name), value: Str::of(value) });
        Slice::new(arena.alloc_slice_fill_iter(values))
    }

    unsafe fn copy(raw: &Self::Raw) -> Result<Self> {
        // SAFETY: the caller's promise.
        let pairs =
            unsafe { raw.get().iter().map(|option| (option.name.text(), option.value.text())) };
        Ok(Self(pairs.collect()))
    }
}

impl Wire for Heap {
    type Raw = abi::Heap;

    fn lend(&self, _: &Bump) -> abi::Heap {
        let Self { size, free, is_host_ram } = *self;
        abi::Heap { size: size as u64, free: free as u64, is_host_ram: is_host_ram.into() }
    }

    unsafe fn copy(raw: &abi::Heap) -> Result<Self> {
        let abi::Heap { size, free, is_host_ram } = *raw;
        Ok(Self { size: size as usize, free: free as usize, is_host_ram: is_host_ram != 0 })
    }
}

impl Wire for DeviceInfo {
    type Raw = abi::DeviceInfo;

    fn lend(&self, arena: &Bump) -> abi::DeviceInfo {
        let BufferInfo { alignment, max_size, host_visible, host_import } = self.buffers;
        abi::DeviceInfo {
            name: Str::of(&self.name),
            kind: self.kind.encode(),
            uuid: self.uuid.unwrap_or_default(),
            driver: Str::of(&self.driver),
            features: lend_all(&self.features, arena),
            heaps: lend_all(&self.heaps, arena),
            buffers: abi::BufferInfo {
                alignment: alignment as u64,
                max_size: max_size as u64,
                host_visible: host_visible.into(),
                imports_file_mappings: host_import
                    .is_some_and(|import| import.file_mappings)
                    .into(),
                import_alignment: host_import.map_or(0, |import| import.alignment as u64),
            },
        }
    }

    unsafe fn copy(raw: &abi::DeviceInfo) -> Result<Self> {
        let import = HostImport {
            alignment: raw.buffers.import_alignment as usize,
            file_mappings: raw.buffers.imports_file_mappings != 0,
        };
        let buffers = BufferInfo {
            alignment: raw.buffers.alignment as usize,
            max_size: raw.buffers.max_size as usize,
            host_visible: raw.buffers.host_visible != 0,
            host_import: (import.alignment != 0).then_some(import),
        };
        // SAFETY: the caller's promise.
        unsafe {
            Ok(Self {
                name: raw.name.text(),
                kind: DeviceKind::decode(raw.kind),
                uuid: (raw.uuid != [0; 16]).then_some(raw.uuid),
                driver: raw.driver.text(),
                features: copy_all(raw.features)?,
                heaps: copy_all(raw.heaps)?,
                buffers,
            })
        }
    }
}
