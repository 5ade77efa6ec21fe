//! Where plugins are looked for.

use std::env::consts::DLL_EXTENSION;
use std::path::{Path, PathBuf};

use super::Skipped;
use crate::platform;

/// A library to try.
pub struct Candidate {
    /// What users are shown.
    pub path: PathBuf,
    /// What the loader is given.
    pub file: PathBuf,
}

impl Candidate {
    pub fn is_built_in(&self) -> bool {
        self.path != self.file
    }
}

type Found = Result<Candidate, Skipped>;

/// The libraries at a path that the user named: a file, or a folder of them.
pub fn named(path: &Path) -> Vec<Found> {
    let files =
        if path.is_dir() { libraries_in(path) } else { path.metadata().map(|_| vec![path.into()]) };
    match files {
        Ok(files) => {
            files.into_iter().map(|file| Ok(Candidate { path: file.clone(), file })).collect()
        }
        Err(error) => vec![Err(Skipped::new(path, error))],
    }
}

/// The libraries that `OPDOCK_PLUGIN_PATH` names, or that are in the folders that it names.
pub fn environment() -> Vec<Found> {
    let list = std::env::var_os("OPDOCK_PLUGIN_PATH").unwrap_or_default();
    let paths = std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty());
    let libraries = |path: PathBuf| match path.is_absolute() && !path.is_dir() {
        true => named(&path),
        false => searched(&path),
    };
    paths.flat_map(libraries).collect()
}

/// The libraries in the user's folder, then in the one beside the executable.
pub fn standard_folders() -> Vec<Found> {
    let user = dirs::data_dir().map(|data| data.join("opdock"));
    let beside = std::env::current_exe().ok().and_then(|exe| Some(exe.parent()?.to_owned()));
    let folders = [user, beside].into_iter().flatten().map(|parent| parent.join("plugins"));
    folders.filter(|folder| folder.is_dir()).flat_map(|folder| searched(&folder)).collect()
}

/// The libraries in a folder that no one else can have put there.
fn searched(folder: &Path) -> Vec<Found> {
    const REMEDY: &str = "name it with --plugin to load it all the same";

    if folder.is_relative() {
        return vec![Err(Skipped::new(
            folder,
            format!("it depends on the current folder; {REMEDY}"),
        ))];
    }
    let trusted = |candidate: Candidate| {
        let paths =
            deciding_paths(&candidate.file).map_err(|why| Skipped::new(&candidate.path, why))?;
        match paths.iter().find_map(|path| platform::open_to_others(path)) {
            Some(open) => Err(Skipped::new(
                &candidate.path,
                format!("other users may change {}; {REMEDY}", open.display()),
            )),
            None => Ok(candidate),
        }
    };
    named(folder).into_iter().map(|found| found.and_then(trusted)).collect()
}

/// What decides which library this is: the real file, its folder, the folder that it was found in,
/// and each link on the way.
fn deciding_paths(file: &Path) -> std::io::Result<Vec<PathBuf>> {
    // This fails on a circle of links, so the walk below ends.
    let real = file.canonicalize()?;
    let mut paths = vec![real.with_file_name(""), real, file.with_file_name("").canonicalize()?];
    let mut pending = vec![file.to_owned()];
    while let Some(path) = pending.pop() {
        // A last `/` or `/.` would make a link pass for its target.
        for link in path.ancestors().map(|path| path.components().as_path()) {
            let Ok(target) = link.read_link() else { continue };
            let folder = link.with_file_name("").canonicalize()?;
            paths.push(folder.join(link.file_name().unwrap_or_default()));
            pending.push(folder.join(target));
        }
    }
    Ok(paths)
}

fn libraries_in(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let entries = folder.read_dir()?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == DLL_EXTENSION));
    files.sort();
    Ok(files)
}

/// The libraries inside this program. Each is put in a file once, for all registries.
#[cfg(feature = "builtin")]
pub fn built_in() -> Vec<Found> {
    use std::sync::LazyLock;

    static FILES: LazyLock<Vec<std::io::Result<PathBuf>>> = LazyLock::new(|| {
        let plugins = opdock_builtin::PLUGINS.iter();
        plugins.map(|(name, bytes)| platform::file_in_memory(name, bytes)).collect()
    });
    let candidate = |((name, _), file): (&(&str, _), &std::io::Result<PathBuf>)| {
        let path = PathBuf::from(format!("builtin:{name}"));
        let file = file.as_ref().map_err(|error| Skipped::new(&path, error))?.clone();
        Ok(Candidate { path, file })
    };
    opdock_builtin::PLUGINS.iter().zip(FILES.iter()).map(candidate).collect()
}

/// This program was built without the built-in plugins.
#[cfg(not(feature = "builtin"))]
pub fn built_in() -> Vec<Found> {
    Vec::new()
}
