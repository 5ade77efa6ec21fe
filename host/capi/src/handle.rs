//! Opaque handles. Each starts with its type's tag, so that one of another type is an error, and is
//! counted, so that a callback may free what the call in progress is using.

use std::ops::Deref;
use std::sync::{Arc, TryLockError, TryLockResult};

use crate::arguments::{Out, check_address};
use crate::error::{Error, Result, Status, catch, invalid};

/// A type that C holds handles to.
pub trait Kind: Send + Sync {
    /// As in the header.
    const NAME: &str;
    /// FNV-1a of the name.
    const TAG: u64 = {
        let (name, mut hash, mut at) = (Self::NAME.as_bytes(), 0xcbf2_9ce4_8422_2325_u64, 0);
        while at < name.len() {
            hash = (hash ^ name[at] as u64).wrapping_mul(0x100_0000_01b3);
            at += 1;
        }
        hash
    };
}

/// Declares a kind of handle, and exports the function that frees one.
macro_rules! handle {
    ($type:ident, $name:literal, $free:ident($argument:ident)) => {
        impl $crate::handle::Kind for $type {
            const NAME: &str = $name;
        }

        #[unsafe(no_mangle)]
        extern "C" fn $free($argument: $crate::handle::Mut<$type>) {
            $argument.free();
        }
    };
}
pub(crate) use handle;

#[repr(C)]
pub struct Tagged<T> {
    tag: u64,
    value: T,
}

impl<T> Deref for Tagged<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// Whether `pointer` leads to a `T`.
///
/// # Safety
/// It is null, or something of this library's that has not been freed.
pub unsafe fn is<T: Kind>(pointer: *const u64) -> bool {
    // SAFETY: the caller's promise; everything that C is given starts with a tag.
    !pointer.is_null() && pointer.is_aligned() && unsafe { pointer.read() } == T::TAG
}

/// `const opdock_… *`: null, or a handle of any type that has not been freed. Only C makes one.
#[repr(transparent)]
pub struct Const<T>(*const Tagged<T>);

/// The same, where the header has no `const`. What changes is behind a lock.
pub type Mut<T> = Const<T>;

impl<T: Kind> Const<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// The value, without counting or allocating: for calls that have no callback.
    pub fn peek(&self) -> Option<&T> {
        // SAFETY: the type's invariant, and the tag says that it is a `T`.
        unsafe { is::<T>(self.0.cast()).then(|| &(*self.0).value) }
    }

    pub fn get(&self, what: &str) -> Result<Arc<Tagged<T>>> {
        check_address(self.0.cast::<u64>(), what)?;
        self.peek().ok_or_else(|| invalid!("`{what}` is not an {}", T::NAME))?;
        // SAFETY: a `T` came from `Arc::into_raw`, and C still holds that count.
        unsafe {
            Arc::increment_strong_count(self.0);
            Ok(Arc::from_raw(self.0))
        }
    }

    pub fn optional(&self, what: &str) -> Result<Option<Arc<Tagged<T>>>> {
        (!self.is_null()).then(|| self.get(what)).transpose()
    }

    /// Gives up C's count. Null, and a handle of another type, are left alone.
    pub fn free(self) {
        if self.peek().is_some() {
            // SAFETY: a `T` came from `Arc::into_raw`, and C frees it once.
            let handle = unsafe { Arc::from_raw(self.0) };
            // A panic has been printed by its hook, and there is no one to return it to.
            let _ = catch(|| {
                drop(handle);
                Ok(())
            });
        }
    }
}

/// `opdock_… **`: where a new handle goes.
pub type New<T> = Out<*const Tagged<T>>;

impl<T: Kind> New<T> {
    /// Stores a handle to what `make` gives, or else null.
    pub fn make(&self, make: impl FnOnce() -> Result<T>) -> Result<()> {
        let tagged = |value| Arc::into_raw(Arc::new(Tagged { tag: T::TAG, value }));
        self.store(std::ptr::null(), || make().map(tagged))
    }
}

/// The guard of a handle's lock. No call waits for one, since the holder may be its own caller.
pub fn unless_busy<G>(attempt: TryLockResult<G>, what: &str) -> Result<G> {
    attempt.map_err(|cause| match cause {
        TryLockError::WouldBlock => {
            Error::new(Status::BUSY, format_args!("another call is using `{what}`"))
        }
        TryLockError::Poisoned(_) => {
            Error::new(Status::INTERNAL, format_args!("an earlier fault spoilt `{what}`; free it"))
        }
    })
}
