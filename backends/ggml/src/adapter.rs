//! One of ggml's devices: what it says of itself, and what this plugin knows of its backend.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use opdock_sdk::{DeviceInfo, DeviceKind, Error, Heap, HostImport, Result, TensorType};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::library::api::{self, AddServer, Properties, RawBufferType, RawDevice, RawRegistry};
use crate::library::{Context, Installation, RawTensor, text};

/// The backends that keep blocks as GGUF does. Others, such as CANN and OpenCL, rearrange a weight
/// when they are given it, or when they first use it.
const PLAIN_BLOCKS: &[&str] = &["Vulkan", "CUDA", "ROCm", "MUSA", "Metal", "MTL"];
/// ggml counts these Vulkan drivers as GPUs.
const SOFTWARE_DRIVERS: &[&str] = &["llvmpipe", "SwiftShader"];
/// The largest page of a system where a GPU imports the host's memory.
const PAGE: usize = 16 << 10;

pub struct Adapter {
    pub ggml: &'static Installation,
    pub raw: RawDevice,
    pub buffer_type: RawBufferType,
    /// ggml's name for it, such as `Vulkan0`.
    pub name: String,
    pub kind: DeviceKind,
    pub alignment: usize,
    /// Whether its buffers are ordinary memory, where a tensor may start anywhere.
    pub is_host: bool,
    pub has_plain_blocks: bool,
    registry: RawRegistry,
    description: String,
}

impl Adapter {
    /// GPUs come first, and the CPU comes before its helpers, such as BLAS, so that device 0 can run
    /// a whole model. The devices of RPC servers come last.
    pub fn list(ggml: &'static Installation, servers: &[String]) -> Result<Vec<Arc<Self>>> {
        let api = &ggml.api;
        // SAFETY: the indices are below the count.
        let local =
            unsafe { (0..(api.backend_dev_count)()).map(|index| (api.backend_dev_get)(index)) };
        let mut adapters: Vec<_> = local.map(|device| Self::new(ggml, device)).collect();
        adapters.sort_by_key(|adapter| (adapter.is_host, adapter.kind == DeviceKind::Accelerator));
        for server in servers {
            let remote = connect(ggml, server)?.into_iter().map(|device| Self::new(ggml, device));
            adapters
                .extend(remote.map(|adapter| Self { kind: DeviceKind::Accelerator, ..adapter }));
        }
        if adapters.is_empty() {
            return Err(Error::unsupported("this ggml has no backend with a device"));
        }
        Ok(adapters.into_iter().map(Arc::new).collect())
    }

    fn new(ggml: &'static Installation, raw: RawDevice) -> Self {
        let api = &ggml.api;
        // SAFETY: a device, its registry, its buffer type and their names last as long as ggml.
        unsafe {
            let registry = (api.backend_dev_backend_reg)(raw);
            let buffer_type = (api.backend_dev_buffer_type)(raw);
            let description = text((api.backend_dev_description)(raw));
            let is_host = (api.backend_buft_is_host)(buffer_type);
            let backend = text((api.backend_reg_name)(registry));
            Self {
                ggml,
                raw,
                buffer_type,
                name: text((api.backend_dev_name)(raw)),
                kind: match (api.backend_dev_type)(raw) {
                    api::DEVICE_CPU => DeviceKind::Cpu,
                    _ if SOFTWARE_DRIVERS.iter().any(|driver| description.contains(driver)) => {
                        DeviceKind::Software
                    }
                    api::DEVICE_GPU => DeviceKind::DiscreteGpu,
                    api::DEVICE_INTEGRATED_GPU if !ggml.version.is_early() => {
                        DeviceKind::IntegratedGpu
                    }
                    _ => DeviceKind::Accelerator,
                },
                alignment: (api.backend_buft_get_alignment)(buffer_type)
                    .max(32)
                    .next_power_of_two(),
                is_host,
                has_plain_blocks: is_host || PLAIN_BLOCKS.contains(&backend.as_str()),
                registry,
                description,
            }
        }
    }

    pub fn describe(&self) -> DeviceInfo {
        let heap = self.heap();
        // SAFETY: the buffer type lasts as long as ggml.
        let max_size = unsafe { (self.ggml.api.backend_buft_get_max_size)(self.buffer_type) };
        let alignment = if self.is_host { self.alignment } else { PAGE };
        let mut info = DeviceInfo::new(&self.description, self.kind, heap);
        info.driver = format!("ggml {}, {}", self.ggml.version, self.name);
        info.buffers.alignment = self.alignment;
        info.buffers.max_size = max_size.min(heap.size) / self.alignment * self.alignment;
        info.buffers.host_visible = self.is_host;
        info.buffers.host_import =
            self.imports().then_some(HostImport { alignment, file_mappings: true });
        info
    }

    fn heap(&self) -> Heap {
        let (mut free, mut size) = (0, 0);
        // SAFETY: the device lasts as long as ggml, and the pointers for the call.
        unsafe { (self.ggml.api.backend_dev_memory)(self.raw, &mut free, &mut size) };
        let is_shared = matches!(self.kind, DeviceKind::IntegratedGpu | DeviceKind::Software);
        if size > 0 && !self.is_host {
            return Heap { size, free: free.min(size), is_host_ram: is_shared };
        }
        // ggml gives zeros where it does not know, and takes all of the host's RAM to be free.
        let wanted = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(wanted);
        let (size, room) =
            system.cgroup_limits().map_or((system.total_memory(), u64::MAX), |limits| {
                (limits.total_memory, limits.total_memory.saturating_sub(limits.rss))
            });
        let free = system.available_memory().min(room);
        Heap { size: size as usize, free: free as usize, is_host_ram: true }
    }

    fn imports(&self) -> bool {
        if self.ggml.version.is_early() {
            return self.kind == DeviceKind::Cpu;
        }
        let mut properties = Properties::default();
        // SAFETY: the struct is several times as large as ggml's.
        unsafe { (self.ggml.api.backend_dev_get_props)(self.raw, &mut properties) };
        properties.buffer_from_host_ptr == 1
    }

    /// A function that the backend offers by name.
    ///
    /// # Safety
    /// `F` is a pointer to a function with its signature.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Option<F> {
        // SAFETY: the caller's promise.
        unsafe { function(self.ggml, self.registry, name) }
    }

    pub fn supports(&self, op: RawTensor) -> bool {
        // SAFETY: the tensor is alive. ggml asks this of tensors with no memory, too.
        unsafe { (self.ggml.api.backend_dev_supports_op)(self.raw, op) }
    }

    /// The bytes that the backend may touch for a tensor: more than its values where it pads a
    /// matrix's last row, or keeps working memory behind a result.
    pub fn allocation_size(&self, tensor: RawTensor) -> usize {
        // SAFETY: the buffer type and the tensor are alive.
        unsafe { (self.ggml.api.backend_buft_get_alloc_size)(self.buffer_type, tensor) }
    }

    /// The size of a weight that must be handed to the backend as a whole, with its dtype, because
    /// the backend pads or rearranges it. `None` where its plain bytes will do.
    pub fn own_size(&self, weight: &TensorType) -> Option<usize> {
        let shape = crate::builder::four(&weight.shape).ok().filter(|_| weight.dtype.is_block())?;
        let context = Context::new(&self.ggml.api, 1);
        let size = self.allocation_size(context.tensor(weight.dtype, shape));
        (size > weight.bytes() || !self.has_plain_blocks).then_some(size)
    }
}

/// # Safety
/// `F` is a pointer to a function with the signature of the one named.
unsafe fn function<F: Copy>(ggml: &Installation, registry: RawRegistry, name: &CStr) -> Option<F> {
    // SAFETY: the registry lasts as long as ggml, and the caller vouches for the type.
    unsafe {
        let address = (ggml.api.backend_reg_get_proc_address)(registry, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// The devices of an RPC server.
fn connect(ggml: &Installation, server: &str) -> Result<Vec<RawDevice>> {
    let api = &ggml.api;
    let endpoint = CString::new(server).map_err(Error::invalid)?;
    let silent = || Error::unsupported(format_args!("the RPC server {server} does not answer"));
    // SAFETY: `AddServer` is that function's signature, and the indices are below the count.
    unsafe {
        let add = (api.backend_reg_by_name)(c"RPC".as_ptr())
            .and_then(|rpc| function::<AddServer>(ggml, rpc, c"ggml_backend_rpc_add_server"))
            .ok_or_else(|| Error::unsupported("the option rpc needs a ggml built with GGML_RPC"))?;
        let registry = add(endpoint.as_ptr()).ok_or_else(silent)?;
        let indices = 0..(api.backend_reg_dev_count)(registry);
        Ok(indices.map(|index| (api.backend_reg_dev_get)(registry, index)).collect())
    }
}
