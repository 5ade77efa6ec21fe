//! The functions that every usable ggml exports, apart from its ops. A field `x` is `ggml_x`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::NonNull;

use super::{Libraries, RawTensor};

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name(NonNull<c_void>);

        // SAFETY: ggml ties nothing to a thread, and only unsafe calls can use a handle.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}
    )*};
}

handles! {
    /// `ggml_context *`
    RawContext;
    /// `ggml_cgraph *`
    RawGraph;
    /// `ggml_backend_reg_t`
    RawRegistry;
    /// `ggml_backend_dev_t`
    RawDevice;
    /// `ggml_backend_t`
    RawBackend;
    /// `ggml_backend_buffer_type_t`
    RawBufferType;
    /// `ggml_backend_buffer_t`
    RawBuffer;
}

pub const DEVICE_CPU: c_int = 0;
pub const DEVICE_GPU: c_int = 1;
pub const DEVICE_INTEGRATED_GPU: c_int = 2;
pub const LOG_WARN: c_int = 3;
pub const LOG_ERROR: c_int = 4;
pub const STATUS_SUCCESS: c_int = 0;
pub const STATUS_ALLOC_FAILED: c_int = -2;
pub const USAGE_WEIGHTS: c_int = 1;

/// `ggml_init_params`
#[repr(C)]
pub struct InitParams {
    pub size: usize,
    pub memory: *mut c_void,
    pub no_alloc: bool,
}

/// `ggml_backend_dev_props` since 0.9, with room for it to grow.
#[derive(Default)]
#[repr(C)]
pub struct Properties {
    _names_memory_kind_and_id: [usize; 6],
    _async_and_host_buffer: [u8; 2],
    pub buffer_from_host_ptr: u8,
    _later: [usize; 32],
}

pub type SetThreads = unsafe extern "C" fn(RawBackend, c_int);
pub type AddServer = unsafe extern "C" fn(*const c_char) -> Option<RawRegistry>;

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        impl Api {
            /// The error is the name of a function that is missing.
            pub fn bind(libraries: &Libraries) -> Result<Self, &'static str> {
                Ok(Self {$($name: {
                    let name = concat!("ggml_", stringify!($name));
                    // SAFETY: the field has the function's signature.
                    unsafe { libraries.function(name) }.ok_or(name)?
                },)*})
            }
        }
    };
}

functions! {
    version() -> *const c_char;
    log_set(extern "C" fn(c_int, *const c_char, *mut c_void), *mut c_void);
    blck_size(u32) -> i64;
    type_size(u32) -> usize;

    init(InitParams) -> RawContext;
    free(RawContext);
    tensor_overhead() -> usize;
    new_tensor(RawContext, u32, c_int, *const i64) -> RawTensor;
    view_1d(RawContext, RawTensor, i64, usize) -> RawTensor;
    op_desc(RawTensor) -> *const c_char;
    graph_overhead_custom(usize, bool) -> usize;
    new_graph_custom(RawContext, usize, bool) -> RawGraph;
    build_forward_expand(RawGraph, RawTensor);

    backend_load_all_from_path(*const c_char);
    backend_reg_by_name(*const c_char) -> Option<RawRegistry>;
    backend_reg_name(RawRegistry) -> *const c_char;
    backend_reg_dev_count(RawRegistry) -> usize;
    backend_reg_dev_get(RawRegistry, usize) -> RawDevice;
    backend_reg_get_proc_address(RawRegistry, *const c_char) -> *const c_void;

    backend_dev_count() -> usize;
    backend_dev_get(usize) -> RawDevice;
    backend_dev_by_type(c_int) -> Option<RawDevice>;
    backend_dev_name(RawDevice) -> *const c_char;
    backend_dev_description(RawDevice) -> *const c_char;
    backend_dev_type(RawDevice) -> c_int;
    backend_dev_memory(RawDevice, *mut usize, *mut usize);
    backend_dev_get_props(RawDevice, *mut Properties);
    backend_dev_backend_reg(RawDevice) -> RawRegistry;
    backend_dev_buffer_type(RawDevice) -> RawBufferType;
    backend_dev_buffer_from_host_ptr(RawDevice, *mut u8, usize, usize) -> Option<RawBuffer>;
    backend_dev_supports_op(RawDevice, RawTensor) -> bool;
    backend_dev_init(RawDevice, *const c_char) -> Option<RawBackend>;

    backend_buft_get_alignment(RawBufferType) -> usize;
    backend_buft_get_max_size(RawBufferType) -> usize;
    backend_buft_get_alloc_size(RawBufferType, RawTensor) -> usize;
    backend_buft_is_host(RawBufferType) -> bool;
    backend_buft_alloc_buffer(RawBufferType, usize) -> Option<RawBuffer>;

    backend_buffer_get_base(RawBuffer) -> *mut u8;
    backend_buffer_set_usage(RawBuffer, c_int);
    backend_buffer_clear(RawBuffer, u8);
    backend_buffer_free(RawBuffer);

    backend_tensor_alloc(RawBuffer, RawTensor, *mut u8) -> c_int;
    backend_view_init(RawTensor) -> c_int;
    backend_tensor_set(RawTensor, *const u8, usize, usize);
    backend_tensor_get(RawTensor, *mut u8, usize, usize);

    backend_graph_compute_async(RawBackend, RawGraph) -> c_int;
    backend_synchronize(RawBackend);
    backend_free(RawBackend);
}

/// The error that a `ggml_status` stands for.
pub fn check(status: c_int, doing: &str) -> opdock_sdk::Result<()> {
    use opdock_sdk::Error;
    match status {
        STATUS_SUCCESS => Ok(()),
        STATUS_ALLOC_FAILED => Err(Error::out_of_memory(format_args!("ggml cannot {doing}"))),
        _ => Err(Error::internal(format_args!("ggml failed to {doing}, with status {status}"))),
    }
}
