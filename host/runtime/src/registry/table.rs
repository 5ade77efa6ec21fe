//! Opens a library, checks that it is a plugin with our ABI, and calls its functions.

use std::path::Path;

use abi_stable::StableAbi;
use abi_stable::abi_stability::abi_checking::check_layout_compatibility;
use opdock_abi::ext::Extension;
use opdock_abi::{self as abi, Call, Sink, Status, Str};
use opdock_sdk::wire::Code;
use opdock_sdk::{Cancel, ErrorKind};

use super::log::HOST;
use super::plausible::{self, MAX_TEXT};
use crate::platform::Library;

/// A plugin's table, with our version and layout and no null entry.
#[derive(Clone, Copy)]
pub struct Table(pub &'static abi::Plugin);

// SAFETY: the table never changes, and the ABI lets any thread call it.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

/// An entry of a [`Table`].
macro_rules! entry {
    ($table:expr, $name:ident) => {
        $table.0.$name.expect("Table::open refuses null entries")
    };
}
pub(super) use entry;

macro_rules! first_null {
    ($table:ident: $($name:ident)*) => {
        [$((stringify!($name), $table.$name.is_none())),*].into_iter().find(|(_, null)| *null)
    };
}

impl Table {
    /// Loads the library; else says why it is of no use.
    pub fn open(path: &Path) -> Result<Self, String> {
        let library = Library::open(path)?;
        // SAFETY: the ABI fixes these symbols' signatures.
        let (entry, layout) = unsafe {
            (
                library.function::<abi::Entry>(abi::ENTRY_SYMBOL),
                library.function::<abi::LayoutEntry>(abi::LAYOUT_SYMBOL),
            )
        };
        let entry = entry.ok_or("it is not an opdock plugin: it exports no opdock_plugin_entry")?;
        // SAFETY: the host's table is a static.
        let table = unsafe { entry(&HOST) };
        if table.is_null() {
            return Err("its entry point returned no table".to_owned());
        }
        let misplaced = || format!("its entry point returned {table:p}, where no table can be");
        if !table.cast::<u32>().is_aligned() {
            return Err(misplaced());
        }
        // SAFETY: every version's table starts with its version.
        let version = unsafe { table.cast::<u32>().read() };
        if version != abi::ABI_VERSION {
            return Err(format!(
                "it has ABI version {version}, and this host has {}",
                abi::ABI_VERSION
            ));
        }
        // SAFETY: the function returns null or a pointer to a static.
        if let Some(layout) = layout.and_then(|layout| unsafe { layout().as_ref() })
            && let Err(differences) = check_layout_compatibility(abi::Tables::LAYOUT, layout)
        {
            tracing::debug!("{}: {differences}", path.display());
            return Err("its ABI tables have another layout; rebuild it with opdock-sdk".to_owned());
        }
        if !table.is_aligned() {
            return Err(misplaced());
        }
        // SAFETY: it has our version, and stays valid until the process ends.
        let table = unsafe { &*table };
        let null = first_null!(table: load unload list_devices open_device close_device allocate
            free write read supports_op compile run wait drop_executable extension);
        match null {
            Some((name, _)) => Err(format!("the entry `{name}` of its table is null")),
            None => Ok(Self(table)),
        }
    }

    /// The plugin's table for this extension, if it has one.
    pub fn extension<E: Extension>(self) -> Option<&'static E> {
        // SAFETY: any thread may ask at any time.
        let table = unsafe { entry!(self, extension)(Str::of(E::NAME)) }.cast::<E>();
        // SAFETY: the name fixes the table's type, and it stays valid until the process ends.
        if table.is_aligned() { unsafe { table.as_ref() } } else { None }
    }
}

/// Makes one fallible call, and gathers its message.
pub fn call(cancel: Cancel, function: impl FnOnce(&Call) -> Status) -> opdock_sdk::Result<()> {
    let mut message = String::new();
    let mut receive = |&text: &Str| {
        if (message.len() as u64) < MAX_TEXT {
            // SAFETY: the plugin lends the text for the duration of `put`.
            message += &unsafe { plausible::copy_text(text) };
        }
    };
    let status = function(&Call { message: Sink::new(&mut receive), cancelled: cancel.0.as_ptr() });
    if status == Status::OK {
        return Ok(());
    }
    let words: Vec<_> = message.split(char::is_control).filter(|part| !part.is_empty()).collect();
    let message = if words.is_empty() { "it gave no reason".to_owned() } else { words.join(" ") };
    Err(opdock_sdk::Error::new(ErrorKind::decode(status), message))
}
