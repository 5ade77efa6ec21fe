//! Compiles every `vulkan/**/*.comp` to SPIR-V, and writes a `Shader` static for each.
//!
//! `vulkan/mul_mat/tiled.comp` becomes `MUL_MAT_TILED`. An `#include` names a file by its path
//! under `vulkan/`, or by its name alone if it lies in `vulkan/include/`.

use std::collections::BTreeMap;
use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{env, fs};

use glslang::include::{IncludeHandler, IncludeResult, IncludeType};
use glslang::{
    Compiler, CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, Target,
    VulkanVersion,
};
use rayon::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The text of each file, by its path under `vulkan/`.
struct Sources(BTreeMap<String, String>);

impl Sources {
    fn read() -> Result<Self> {
        let mut files = BTreeMap::new();
        for path in glob::glob("vulkan/**/*.*")? {
            let path = path?;
            let name = path.strip_prefix("vulkan")?.to_string_lossy().replace('\\', "/");
            files.insert(name, fs::read_to_string(&path)?);
        }
        Ok(Self(files))
    }

    fn find(&self, name: &str) -> Option<&String> {
        self.0.get(name).or_else(|| self.0.get(&format!("include/{name}")))
    }

    /// `text`, and then all that it includes.
    fn with_includes(&self, text: &str) -> String {
        let names = text.lines().filter_map(|line| line.strip_prefix("#include "));
        let included = names.filter_map(|name| self.find(name.trim().trim_matches('"')));
        included.fold(text.to_owned(), |all, text| all + &self.with_includes(text))
    }

    fn compile(&self, text: &str) -> Result<Vec<u32>> {
        let options = CompilerOptions {
            target: Target::Vulkan {
                version: VulkanVersion::Vulkan1_3,
                spirv_version: SpirvVersion::SPIRV1_6,
            },
            ..CompilerOptions::default()
        };
        let source = ShaderSource::from(text);
        let (mut includes, defines) = (self, None::<&[(&str, Option<&str>)]>);
        let input = ShaderInput::new(
            &source,
            ShaderStage::Compute,
            &options,
            defines,
            Some(&mut includes),
        )?;
        let compiler = Compiler::acquire().ok_or("glslang did not start")?;
        Ok(compiler.create_shader(input)?.compile()?)
    }

    /// Compiles one shader into `out`, unless the result is there, and returns its Rust item.
    fn build(&self, path: &str, text: &str, out: &Path) -> Result<String> {
        let mut hasher = DefaultHasher::new();
        let whole = self.with_includes(text);
        (&whole, include_str!("build.rs")).hash(&mut hasher);
        let spirv = out.join(format!("{:016x}.spv", hasher.finish()));
        if !spirv.exists() {
            let words = self.compile(text).map_err(|error| format!("vulkan/{path}: {error}"))?;
            let partial = spirv.with_extension("partial");
            fs::write(&partial, words.iter().flat_map(|w| w.to_le_bytes()).collect::<Vec<_>>())?;
            fs::rename(partial, &spirv)?;
        }
        let name = path.trim_end_matches(".comp");
        let ident = name.replace('/', "_").to_uppercase();
        let pushed = whole.contains("#define PUSHED_PARAMS");
        Ok(format!(
            "/// `vulkan/{path}`.
            pub static {ident}: Shader =
                Shader {{ name: {name:?}, pushed: {pushed}, spirv: include_bytes!({spirv:?}) }};\n"
        ))
    }
}

impl IncludeHandler for &Sources {
    fn include(&mut self, _: IncludeType, name: &str, _: &str, _: usize) -> Option<IncludeResult> {
        Some(IncludeResult { name: name.into(), data: self.find(name)?.clone() })
    }
}

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=vulkan");
    let out = env::var("OUT_DIR")?;
    let sources = Sources::read()?;
    let shaders = sources.0.par_iter().filter(|(path, _)| path.ends_with(".comp"));
    let items: Vec<_> =
        shaders.map(|(path, text)| sources.build(path, text, out.as_ref())).collect();
    let mut module = String::new();
    for item in items {
        match item {
            Ok(item) => module += &item,
            Err(error) => {
                let message = error.to_string().replace("\\n", "\n");
                message.lines().for_each(|line| println!("cargo::error={line}"));
            }
        }
    }
    Ok(fs::write(Path::new(&out).join("vulkan.rs"), module)?)
}
