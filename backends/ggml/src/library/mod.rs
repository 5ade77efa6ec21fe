//! Finds ggml's libraries in the user's folder, opens them, and checks what this plugin assumes.

pub mod api;
mod context;
mod version;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use libloading::Library;
use opdock_sdk::{DType, Error, Result};

use self::api::{Api, DEVICE_CPU};
pub use self::context::{Context, RawTensor, Shape, dense_strides};
pub use self::version::Version;
use crate::builder::Constructors;

/// Where the libraries may be under the folder that the user names.
const PLACES: &[&str] = &["", "lib", "lib64", "bin", "build/bin"];
/// Where backends that are modules may be, from the libraries' folder.
const MODULE_PLACES: &[&str] = &["", "ggml", "../bin", "../libexec"];

/// One installation of ggml. It is never unloaded, since its backends keep threads and drivers.
pub struct Installation {
    pub api: Api,
    pub constructors: Constructors,
    pub version: Version,
    /// Those of our dtypes that it has.
    pub dtypes: Vec<DType>,
    file: PathBuf,
}

/// ggml's registry of backends belongs to the process, so each installation is set up once.
static OPENED: Mutex<Vec<&'static Installation>> = Mutex::new(Vec::new());

/// The library `ggml` in or under this folder.
pub fn find(folder: &Path) -> Result<PathBuf> {
    let invalid = |why: &dyn std::fmt::Display| {
        Error::invalid(format_args!("the option path is {:?}: {why}", folder.display()))
    };
    let folder = folder.canonicalize().map_err(|error| invalid(&error))?;
    if !folder.is_dir() {
        return Err(invalid(&"expected a folder"));
    }
    PLACES.iter().find_map(|place| file_in(&folder.join(place), "ggml")).ok_or_else(|| {
        invalid(&format_args!(
            "there is no {DLL_PREFIX}ggml{DLL_SUFFIX} in it, nor in its {}",
            PLACES[1..].join(", ")
        ))
    })
}

/// A package with no development files has only `libggml.so.0`.
fn file_in(folder: &Path, library: &str) -> Option<PathBuf> {
    let name = format!("{DLL_PREFIX}{library}{DLL_SUFFIX}");
    let files = std::fs::read_dir(folder).ok()?.flatten();
    let files = files.filter(|file| file.file_name().to_string_lossy().starts_with(&name));
    files.map(|file| file.path()).filter(|path| path.is_file()).min()
}

pub fn open(folder: &Path) -> Result<&'static Installation> {
    let file = find(folder)?;
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = opened.iter().find(|known| known.file == file) {
        return Ok(known);
    }
    let installation = Box::leak(Box::new(Installation::load(file)?));
    opened.push(installation);
    Ok(installation)
}

impl Installation {
    fn load(file: PathBuf) -> Result<Self> {
        let folder = file.parent().expect("it was found in a folder");
        let base = file_in(folder, "ggml-base").ok_or_else(|| {
            let folder = folder.display();
            Error::unsupported(format_args!("{folder} has no {DLL_PREFIX}ggml-base{DLL_SUFFIX}"))
        })?;
        let libraries = Libraries([open_library(&base)?, open_library(&file)?]);
        if libraries.are_strangers() {
            return Err(Error::unsupported(format_args!(
                "{} is bound to another ggml: one is already in this process, or comes first on the \
                 library path",
                file.display()
            )));
        }
        let api = Api::bind(&libraries).map_err(|name| {
            let file = file.display();
            Error::unsupported(format_args!("{file} has no {name}: it is too old, or too new"))
        })?;
        // SAFETY: the callback lasts as long as the process and takes no data; the version is static.
        let version = unsafe {
            (api.log_set)(log, std::ptr::null_mut());
            Version::new(text((api.version)()))
        };
        if let Some(warning) = version.warning() {
            tracing::warn!("{warning}");
        }
        let dtypes = DType::ALL.iter().copied().filter(|&dtype| has(&libraries, &api, dtype));
        let (dtypes, constructors) = (dtypes.collect(), Constructors::bind(&libraries));
        context::verify_layout(&api).map_err(|field| {
            Error::unsupported(format_args!(
                "ggml {version} keeps a tensor's {field} in a new place"
            ))
        })?;
        load_modules(&api, folder);
        Ok(Self { api, constructors, version, dtypes, file })
    }
}

fn open_library(file: &Path) -> Result<&'static Library> {
    // SAFETY: the user named this folder, and so trusts its libraries with the process.
    let library = unsafe { Library::new(file) };
    let library = library.map_err(|error| {
        Error::unsupported(format_args!("{} does not load: {error}", file.display()))
    })?;
    Ok(Box::leak(Box::new(library)))
}

/// `ggml-base`, then `ggml`.
pub struct Libraries([&'static Library; 2]);

impl Libraries {
    /// The function of this name.
    ///
    /// # Safety
    /// `F` is a pointer to a function with its signature.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, and the libraries are never closed.
        self.0.iter().rev().find_map(|library| Some(*unsafe { library.get(name.as_bytes()) }.ok()?))
    }

    /// The loader knows libraries by name, so it may have given `ggml` another folder's `ggml-base`.
    fn are_strangers(&self) -> bool {
        // SAFETY: the addresses are only compared.
        let found = self.0.map(|library| unsafe { library.get::<*const c_void>(b"ggml_init") });
        matches!(found, [Ok(ours), Ok(theirs)] if *ours != *theirs)
    }
}

/// ggml's type codes are GGUF's, as ours are, but it reads past its tables for one that it lacks.
fn has(libraries: &Libraries, api: &Api, dtype: DType) -> bool {
    let decoder = format!("dequantize_row_{}", dtype.name().replace("_k", "_K"));
    // SAFETY: the decoder is never called, and the sizes are asked only of a type that ggml has.
    unsafe {
        (!dtype.is_block() || libraries.function::<extern "C" fn()>(&decoder).is_some())
            && (api.blck_size)(dtype.code()) == dtype.block_len() as i64
            && (api.type_size)(dtype.code()) == dtype.block_bytes()
    }
}

/// Loads the backends of a build that has them as modules. `ggml_backend_load_all` would also load
/// them from the current folder.
fn load_modules(api: &Api, folder: &Path) {
    let folders = MODULE_PLACES.iter().map(|place| folder.join(place));
    for folder in folders.filter(|folder| folder.is_dir()) {
        let Ok(path) = CString::new(folder.into_os_string().into_encoded_bytes()) else { continue };
        // SAFETY: the path outlives the call, and `OPENED` is locked while the registry changes.
        let has_cpu = unsafe {
            (api.backend_load_all_from_path)(path.as_ptr());
            (api.backend_dev_by_type)(DEVICE_CPU).is_some()
        };
        if has_cpu {
            return;
        }
    }
}

/// ggml's errors are warnings here, since a call that fails reports that itself.
extern "C" fn log(level: c_int, message: *const c_char, _: *mut c_void) {
    // SAFETY: ggml lends the message for this call.
    let message = unsafe { text(message) };
    match level {
        api::LOG_ERROR => tracing::warn!("{message}"),
        api::LOG_WARN => tracing::info!("{message}"),
        _ => tracing::debug!("{message}"),
    }
}

/// A copy of one of ggml's strings, trimmed.
///
/// # Safety
/// It is null, or ends with a zero.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().trim().to_owned()
}
