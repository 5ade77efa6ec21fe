//! Turns programs into loaded kernels: compiled in parallel, and kept in memory and on disk.

mod nvrtc;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use opdock_sdk::{Cancel, Error, Result, Store};
use opdock_shaders_cuda::{HEADERS, KERNELS};
use rayon::prelude::*;

pub use self::nvrtc::Nvrtc;
use crate::driver::adapter::{Caps, HOPPER};
use crate::driver::context::{Context, Function};

/// A kernel's file with its constants and its parameters. Each costs one compilation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    /// Its path in shaders/cuda, less the extension.
    pub file: &'static str,
    pub defines: String,
    /// See [`Function::load`].
    pub needs_cache: bool,
}

impl Program {
    fn name(&self) -> String {
        format!("opdock_{}", self.file.replace('/', "_"))
    }

    fn source(&self) -> Result<String> {
        let kernel =
            KERNELS.iter().find(|kernel| kernel.path.strip_suffix(".cu") == Some(self.file));
        let kernel =
            kernel.ok_or_else(|| Error::internal(format_args!("no kernel {}", self.file)))?;
        Ok(format!("#define KERNEL {}\n{}#line 1\n{}", self.name(), self.defines, kernel.text))
    }
}

/// Makes machine code for one architecture.
pub struct Compiler {
    nvrtc: Arc<Nvrtc>,
    options: Vec<String>,
    store: Option<Store>,
}

impl Compiler {
    pub fn new(nvrtc: &Arc<Nvrtc>, architecture: usize, cache_dir: Option<PathBuf>) -> Self {
        let own_instructions = if architecture == HOPPER { "a" } else { "" };
        let options =
            vec![format!("-arch=sm_{architecture}{own_instructions}"), "-std=c++17".into()];
        Self { nvrtc: nvrtc.clone(), options, store: cache_dir.as_deref().map(Store::new) }
    }

    pub fn cubin(&self, program: &Program) -> Result<Vec<u8>> {
        let (name, source) = (program.name(), program.source()?);
        let headers = Vec::from_iter(HEADERS.iter().map(|header| header.text));
        let key = (headers, &self.options, self.nvrtc.version.to_string(), &source);
        if let Some(cubin) = self.store.as_ref().and_then(|store| store.load(&key)) {
            return Ok(cubin);
        }
        let (cubin, log) = self.nvrtc.compile(&name, &source, &self.options)?;
        tracing::debug!("compiled {name} {log}");
        if let Some(store) = &self.store
            && let Err(error) = store.save(&key, &cubin).and_then(|()| store.prune())
        {
            tracing::info!("{name} was not cached: {error}");
        }
        Ok(cubin)
    }
}

/// The kernels that a device has loaded.
pub struct Functions {
    compiler: Compiler,
    context: Arc<Context>,
    shared_bytes: usize,
    loaded: HashMap<Program, Arc<Function>>,
}

impl Functions {
    pub fn new(compiler: Compiler, context: &Arc<Context>, caps: &Caps) -> Self {
        Self {
            compiler,
            context: context.clone(),
            shared_bytes: caps.shared_bytes,
            loaded: HashMap::new(),
        }
    }

    /// The kernel of each program.
    pub fn get(&mut self, programs: &[Program], cancel: Cancel) -> Result<Vec<Arc<Function>>> {
        let missing: HashSet<_> =
            programs.iter().filter(|program| !self.loaded.contains_key(program)).collect();
        let compile =
            |program| cancel.check().and_then(|()| Ok((program, self.compiler.cubin(program)?)));
        let cubins: Result<Vec<(&Program, _)>> =
            Vec::from_iter(missing).into_par_iter().with_max_len(1).map(compile).collect();
        for (program, cubin) in cubins? {
            // SAFETY: the module comes from NVRTC, or from a file whose digest matches.
            let function = unsafe {
                Function::load(
                    &self.context,
                    &cubin,
                    &program.name(),
                    self.shared_bytes,
                    program.needs_cache,
                )
            }?;
            self.loaded.insert(program.clone(), Arc::new(function));
        }
        Ok(programs.iter().map(|program| self.loaded[program].clone()).collect())
    }
}
