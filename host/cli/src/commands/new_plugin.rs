//! `opdock new-plugin`: writes a template out as a project of its own.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::global::Global;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The plugin's name, and its new folder's
    name: PathBuf,
    /// Write it in C, not in Rust
    #[arg(long)]
    c: bool,
    /// The folder of the crate opdock-sdk [default: the one that this command was built with]
    #[arg(long, value_name = "DIR", conflicts_with = "c")]
    sdk: Option<PathBuf>,
}

/// What stands for the plugin's name in the templates.
const PLACEHOLDER: &str = "template";

macro_rules! files {
    ($folder:literal: $($path:literal)*) => {
        &[$(($path, include_str!(concat!("../../templates/", $folder, "/", $path)))),*]
    };
}

const C: &[(&str, &str)] = files!("c": "plugin.c" "Makefile" "README.md" "example.json");
const HEADER: &[(&str, &str)] = files!("c": "opdock_plugin.h");
const RUST: &[(&str, &str)] = files!("rust": "src/lib.rs" "README.md" "example.json");

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let (folder, name) = (&args.name, args.name.file_name().unwrap_or_default().to_string_lossy());
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
    ensure!(
        name.starts_with(|c: char| c.is_ascii_lowercase()) && name.chars().all(allowed),
        "a plugin's name is a lower-case letter, then more of them, digits, - and _; {name:?} is not"
    );
    let built_in = opdock::Registry::builder().search(false).build()?;
    ensure!(
        built_in.plugin(&name).is_err() && !name.replace('_', "-").starts_with("opdock-"),
        "{name:?} would take the place of a part of opdock; choose another name"
    );
    // Cargo writes - as _ in a library's name.
    let stem = if args.c { name.to_string() } else { name.replace('-', "_") };
    let library = format!("{DLL_PREFIX}{stem}{DLL_SUFFIX}");
    let fill = |text: &str| {
        let parts = text.split("libtemplate.so").map(|part| part.replace(PLACEHOLDER, &name));
        parts.collect::<Vec<_>>().join(&library)
    };
    let template = if args.c { C } else { RUST };
    let mut files = Vec::from_iter(template.iter().map(|&(path, text)| (path, fill(text))));
    let (build, library) = if args.c {
        files.extend(HEADER.iter().map(|&(path, text)| (path, text.to_owned())));
        files.push((".gitignore", format!("*{DLL_SUFFIX}\n")));
        ("make", format!("./{library}"))
    } else {
        files.push(("Cargo.toml", manifest(&name, args.sdk.as_deref())?));
        files.push((".gitignore", "/target\n".into()));
        ("cargo build --release", format!("target/release/{library}"))
    };

    let is_free =
        folder.read_dir().map_or(!folder.exists(), |mut entries| entries.next().is_none());
    ensure!(is_free, "{} already exists; choose another name", folder.display());
    for (path, text) in &files {
        let path = folder.join(path);
        let written =
            fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    if global.json {
        let files = Vec::from_iter(files.iter().map(|(path, _)| path));
        let folder = folder.to_string_lossy();
        return Ok(output::json(&json!({ "folder": folder, "files": files, "library": library }))?);
    }
    output::line(format_args!("wrote {}; in that folder, run:", folder.display()))?;
    output::line(format_args!("  {build}"))?;
    Ok(output::line(format_args!("  opdock check --plugin {library} --device {name}"))?)
}

/// The project takes the SDK from its sources where those are at hand, and else from the registry.
fn manifest(name: &str, sdk: Option<&Path>) -> Result<String> {
    let is_crate = |folder: &Path| folder.join("Cargo.toml").is_file();
    if let Some(sdk) = sdk {
        ensure!(is_crate(sdk), "{} has no Cargo.toml; name opdock's abi/sdk", sdk.display());
    }
    let sdk = sdk.or(Some(Path::new(opdock::SDK_SOURCES)).filter(|folder| is_crate(folder)));
    let path = sdk.map(Path::canonicalize).transpose()?;
    // A JSON string is a TOML string.
    let path = path.map(|path| format!(", path = {}", json!(path.to_string_lossy())));
    Ok(format!(
        r#"[package]
name = "{name}"
version = "0.1.0"
edition = "2024"

[lib]
crate-type = ["cdylib"]

[dependencies]
opdock-sdk = {{ version = "{}"{} }}

[workspace]
"#,
        env!("CARGO_PKG_VERSION"),
        path.unwrap_or_default()
    ))
}
