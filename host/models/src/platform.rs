//! Everything in this crate that depends on the operating system.

use std::io;
use std::path::Path;

/// Makes `link` a name for the file at `target`, which is relative to the link's folder.
pub(crate) fn link_file(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}
