//! Slices, sinks, codes and handles: what every table is made of.

use std::ffi::c_void;

use abi_stable::StableAbi;

/// `len` values at `data`, which may be null where `len` is 0.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct Slice<T> {
    /// The first value.
    pub data: *const T,
    /// How many there are.
    pub len: u64,
}

/// UTF-8 text, with no terminator.
pub type Str = Slice<u8>;

impl<T> Clone for Slice<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Slice<T> {}

impl<T> Slice<T> {
    /// Points at `values`, without keeping them alive.
    pub const fn new(values: &[T]) -> Self {
        Self { data: values.as_ptr(), len: values.len() as u64 }
    }

    /// The values. A null pointer gives none.
    ///
    /// # Safety
    /// Unless null, `data` points at `len` values that stay alive and unchanged for `'a`. Where
    /// `len` is 0, it may point anywhere.
    pub unsafe fn get<'a>(self) -> &'a [T] {
        if self.data.is_null() || self.len == 0 {
            return &[];
        }
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.data, self.len as usize) }
    }
}

impl Str {
    /// Points at `text`, without keeping it alive.
    pub const fn of(text: &str) -> Self {
        Self::new(text.as_bytes())
    }

    /// A copy of the text, with anything that is not UTF-8 replaced.
    ///
    /// # Safety
    /// As for [`Slice::get`].
    pub unsafe fn text(self) -> String {
        // SAFETY: the caller's promise.
        String::from_utf8_lossy(unsafe { self.get() }).into_owned()
    }
}

/// Receives values of unknown size or number. It copies what it needs, and may be used only by
/// the thread that is in the call, until that call returns.
#[repr(C)]
#[derive(StableAbi)]
pub struct Sink<T> {
    /// The first argument of `put`.
    pub context: *mut c_void,
    /// Takes one value.
    pub put: unsafe extern "C" fn(context: *mut c_void, value: *const T),
}

impl<T> Sink<T> {
    /// Points at `receive`, without keeping it alive. `receive` must not panic.
    pub fn new<F: FnMut(&T)>(receive: &mut F) -> Self {
        unsafe extern "C" fn put<T, F: FnMut(&T)>(context: *mut c_void, value: *const T) {
            // SAFETY: `context` is the closure, alive for the call that was given the sink, and
            // `value` is null or lent for this call.
            unsafe {
                if let Some(value) = value.as_ref() {
                    (*context.cast::<F>())(value);
                }
            }
        }
        Self { context: std::ptr::from_mut(receive).cast(), put: put::<T, F> }
    }

    /// Hands over one value.
    ///
    /// # Safety
    /// The call that received this sink is in progress on this thread, and every pointer inside
    /// `value` is valid.
    pub unsafe fn send(&self, value: &T) {
        // SAFETY: the caller's promise.
        unsafe { (self.put)(self.context, value) }
    }
}

/// What the host lends to every fallible call.
#[repr(C)]
#[derive(StableAbi)]
pub struct Call {
    /// Takes the explanation of a status other than `OK`.
    pub message: Sink<Str>,
    /// Never null. Another thread may make it non-zero, so load it atomically. Long calls poll it
    /// between bounded pieces of work, and return `CANCELLED`.
    pub cancelled: *const u32,
}

/// Declares a `u32` newtype and its known values. Unlike an enum, it can hold an unknown one.
macro_rules! codes {
    ($(#[$doc:meta])* $type:ident { $($(#[$value_doc:meta])* $name:ident = $value:expr,)* }) => {
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(abi_stable::StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $type(pub u32);

        impl $type {
            $($(#[$value_doc])* pub const $name: Self = Self($value);)*
        }
    };
}
pub(crate) use codes;

codes! {
    /// How a call ended. An unknown code counts as `INTERNAL`.
    Status {
        /// It did what was asked.
        OK = 0,
        /// The plugin cannot do this.
        UNSUPPORTED = 1,
        /// An allocation failed.
        OUT_OF_MEMORY = 2,
        /// The device no longer works; only freeing and closing remain.
        DEVICE_LOST = 3,
        /// The call saw its cancellation flag.
        CANCELLED = 4,
        /// An option, an argument or an index was wrong.
        INVALID_ARGUMENT = 5,
        /// A fault in the plugin or its driver.
        INTERNAL = 6,
    }
}

macro_rules! handles {
    ($($(#[$doc:meta])* $type:ident;)*) => {$(
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $type(pub u64);
    )*};
}

handles! {
    /// A plugin, loaded with one set of options. A process may hold several.
    Instance;
    /// An open device.
    Device;
    /// Memory on a device. The plugin chooses any value but 0, which means none.
    Buffer;
    /// A compiled subgraph.
    Executable;
}

impl Buffer {
    /// No memory: it is not assigned yet, or the tensor is empty or elided.
    pub const NONE: Self = Self(0);
}
