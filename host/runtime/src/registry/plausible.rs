//! Looks over a plugin's descriptors before they are copied.
//!
//! No check can tell that a pointer is wild. But a length that was never set, or that counts the
//! wrong thing, is usually absurd, and then costs an error where copying would cost the process.

use opdock_abi::{self as abi, AttrKind, Slice, Str, ext};

/// The most bytes in a name, a message or any other text.
pub const MAX_TEXT: u64 = 1 << 16;
/// The most devices, options, ops, heaps, axes or the like.
pub const MAX_FEW: u64 = 1 << 12;
/// The most of what grows with a graph: nodes, storages and timings.
pub const MAX_MANY: u64 = 1 << 24;

/// What is absurd, such as "a name of 4294967295 bytes".
pub type Verdict = Result<(), String>;

/// A descriptor that a plugin fills.
pub trait Plausible {
    /// # Safety
    /// Each pointer whose length and alignment are plausible is null or valid.
    unsafe fn check(&self) -> Verdict;
}

fn text(text: Str, what: &str) -> Verdict {
    match text.len {
        0..=MAX_TEXT => Ok(()),
        len => Err(format!("{what} of {len} bytes")),
    }
}

/// A copy of a message, or what is wrong with it.
///
/// # Safety
/// As for [`Plausible::check`].
pub unsafe fn copy_text(message: Str) -> String {
    match text(message, "a text") {
        // SAFETY: the caller's promise, for a text that is plausible.
        Ok(()) => unsafe { message.text() },
        Err(absurdity) => format!("({absurdity})"),
    }
}

/// A list of plain values.
fn list<T>(list: Slice<T>, most: u64, what: &str) -> Verdict {
    match list.len {
        len if len > most => Err(format!("a list of {len} {what}")),
        1.. if !list.data.is_aligned() => Err(format!("a misaligned list of {what}")),
        _ => Ok(()),
    }
}

/// A list of descriptors.
///
/// # Safety
/// As for [`Plausible::check`].
pub unsafe fn each<T: Plausible>(all: Slice<T>, what: &str) -> Verdict {
    list(all, MAX_FEW, what)?;
    // SAFETY: the caller's promise, for a list that is plausible.
    unsafe { all.get().iter().try_for_each(|one| one.check()) }
}

/// Implements [`Plausible`] with the checks of a descriptor's fields.
macro_rules! plausible {
    ($($type:ty = |$raw:ident| [$($check:expr),* $(,)?];)*) => {$(
        impl Plausible for $type {
            #[allow(unused_unsafe)]
            unsafe fn check(&self) -> Verdict {
                let $raw = self;
                // SAFETY: the caller's promise covers what the fields point at.
                unsafe { $($check?;)* }
                Ok(())
            }
        }
    )*};
}

plausible! {
    Str = |raw| [text(*raw, "a text")];
    abi::Plugin = |raw| [
        text(raw.name, "a name"),
        text(raw.version, "a version"),
        each(raw.options, "options"),
    ];
    abi::OptionInfo = |raw| [text(raw.name, "an option's name"), text(raw.help, "a help text")];
    abi::DeviceInfo = |raw| [
        text(raw.name, "a device's name"),
        text(raw.driver, "a driver's name"),
        each(raw.features, "features"),
        list(raw.heaps, MAX_FEW, "heaps"),
    ];
    abi::Attr = |raw| [
        text(raw.name, "an attribute's name"),
        match raw.kind {
            AttrKind::TEXT => text(raw.text, "an attribute"),
            AttrKind::INTS => list(raw.integers, MAX_FEW, "integers"),
            _ => Ok(()),
        },
    ];
    ext::Fusion = |raw| [
        list(raw.nodes, MAX_MANY, "nodes"),
        text(raw.label, "a label"),
        list(raw.elided, MAX_MANY, "elided storages"),
    ];
    ext::OpInfo = |raw| [
        text(raw.name, "an op's name"),
        text(raw.meaning, "a meaning"),
        each(raw.inputs, "inputs"),
        each(raw.attrs, "attributes"),
        each(raw.examples, "examples"),
    ];
    ext::InputInfo = |raw| [text(raw.name, "an input's name")];
    ext::AttrInfo = |raw| [raw.value.check()];
    ext::TensorType = |raw| [list(raw.shape, MAX_FEW, "axes")];
    ext::Step = |raw| [
        text(raw.op, "an op's name"),
        list(raw.inputs, MAX_FEW, "inputs"),
        each(raw.attrs, "attributes"),
    ];
}
