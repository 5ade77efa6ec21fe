//! NVIDIA's run-time compiler. cudarc's own loader misses it under the names that CUDA 13 and PyPI
//! give it, and takes no path.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use libloading::Library;
use opdock_sdk::{Error, Result};
use opdock_shaders_cuda::HEADERS;

use crate::driver::Version;

const NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    &["libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "/usr/local/cuda/lib64/libnvrtc.so"]
};

type Handle = *mut c_void;
type Strings = *const *const c_char;

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        impl Functions {
            fn find(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the signatures in nvrtc.h, and the library stays loaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}

functions! {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings);
    nvrtcDestroyProgram(*mut Handle);
    nvrtcCompileProgram(Handle, c_int, Strings);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut u8);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut u8);
}

pub struct Nvrtc {
    functions: Functions,
    pub version: Version,
    /// The compute capabilities that it compiles for, times ten.
    pub architectures: Vec<usize>,
}

fn c_strings<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Vec<CString>> {
    texts.into_iter().map(|text| CString::new(text).map_err(Error::internal)).collect()
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).collect()
}

fn open(path: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: loading NVRTC is what the user asks for by using this plugin.
    unsafe { Library::new(path) }
}

impl Nvrtc {
    /// Loads the library at `path`; or else the system's first that works and that `driver` can
    /// follow, or failing that any that works.
    pub fn load(path: Option<&Path>, driver: Version) -> Result<Self> {
        if let Some(path) = path {
            let library = open(path)
                .map_err(|error| Error::unsupported(format_args!("NVRTC did not load: {error}")))?;
            return Self::new(library, path);
        }
        let load = |name| Some(Self::new(open(Path::new(name)).ok()?, Path::new(name)));
        let mut others = Vec::new();
        for found in NAMES.iter().filter_map(load) {
            match found {
                Ok(nvrtc) if nvrtc.version.0 <= driver.0 => return Ok(nvrtc),
                other => others.push(other),
            }
        }
        others.into_iter().min_by_key(Result::is_err).unwrap_or_else(|| {
            Err(Error::unsupported(
                "NVRTC was not found; install the CUDA toolkit or PyPI's nvidia-cuda-nvrtc, \
                 and if need be name the library with the option cuda.nvrtc",
            ))
        })
    }

    fn new(library: Library, path: &Path) -> Result<Self> {
        let functions = Functions::find(Box::leak(Box::new(library))).map_err(|error| {
            Error::unsupported(format_args!("NVRTC is too old, or is not NVRTC: {error}"))
        })?;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: each pointer is to as many integers as the function writes.
        let architectures = unsafe {
            if (functions.nvrtcVersion)(&mut major, &mut minor) != 0 {
                return Err(Error::unsupported(
                    "NVRTC is the toolkit's stub, and compiles nothing",
                ));
            }
            (functions.nvrtcGetNumSupportedArchs)(&mut count);
            let mut architectures = vec![0; count as usize];
            (functions.nvrtcGetSupportedArchs)(architectures.as_mut_ptr());
            architectures.into_iter().map(|number| number as usize).collect()
        };
        // NVRTC asks the system's loader for its second library, which PyPI puts beside the first.
        let builtins = format!("libnvrtc-builtins.so.{major}.{minor}");
        std::mem::forget(open(&path.with_file_name(builtins)));
        match Version(major as u32, minor as u32) {
            version if version >= Version::OLDEST => Ok(Self { functions, version, architectures }),
            version => Err(Error::unsupported(format_args!(
                "NVRTC is too old: it is {version}, and {} or later is needed",
                Version::OLDEST
            ))),
        }
    }

    /// The machine code of `source`, and what the compiler had to say.
    pub fn compile(
        &self,
        name: &str,
        source: &str,
        options: &[String],
    ) -> Result<(Vec<u8>, String)> {
        let own = c_strings([source, name])?;
        let texts = c_strings(HEADERS.iter().map(|header| header.text))?;
        let names =
            c_strings(HEADERS.iter().map(|header| header.path.trim_start_matches("include/")))?;
        let options = c_strings(options.iter().map(String::as_str))?;
        let (f, mut program, count) = (&self.functions, null_mut(), HEADERS.len() as c_int);
        // SAFETY: the strings outlive the program, each list has the length that is passed with it,
        // and each result goes into as many bytes as NVRTC has asked for.
        let (status, log, cubin) = unsafe {
            let (texts, names) = (pointers(&texts), pointers(&names));
            let (source, name) = (own[0].as_ptr(), own[1].as_ptr());
            (f.nvrtcCreateProgram)(
                &mut program,
                source,
                name,
                count,
                texts.as_ptr(),
                names.as_ptr(),
            );
            let status = (f.nvrtcCompileProgram)(
                program,
                options.len() as c_int,
                pointers(&options).as_ptr(),
            );
            let results = [
                (f.nvrtcGetProgramLogSize, f.nvrtcGetProgramLog),
                (f.nvrtcGetCUBINSize, f.nvrtcGetCUBIN),
            ];
            let [log, cubin] = results.map(|(measure, get)| {
                let mut len = 0;
                measure(program, &mut len);
                let mut bytes = vec![0; len];
                if len > 0 {
                    get(program, bytes.as_mut_ptr());
                }
                bytes
            });
            (f.nvrtcDestroyProgram)(&mut program);
            (status, log, cubin)
        };
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        let log = Vec::from_iter(log.split_whitespace()).join(" ");
        if status != 0 || cubin.is_empty() {
            return Err(Error::internal(format_args!(
                "NVRTC failed on {name} (error {status}): {log}"
            )));
        }
        Ok((cubin, log))
    }
}
