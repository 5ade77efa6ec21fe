//! Keeps calibrations on disk. A missing, damaged or unwritable file only costs a measurement.

use std::io::{self, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Calibration, CalibrationSource};
use crate::Device;

#[derive(Serialize, Deserialize)]
struct Entry {
    key: String,
    calibration: Calibration,
}

/// The file, and everything that the figures depend on.
fn locate(device: &Device) -> Option<(PathBuf, String)> {
    let key = format!("opdock {}; {}", env!("CARGO_PKG_VERSION"), device.fingerprint());
    let hash = std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, &key);
    Some((device.cache_dir()?.join(format!("calibration-{hash:016x}.json")), key))
}

pub fn load(device: &Device) -> Option<Calibration> {
    let (path, key) = locate(device)?;
    let entry: Entry = serde_json::from_slice(&std::fs::read(path).ok()?).ok()?;
    (entry.key == key)
        .then_some(Calibration { source: CalibrationSource::Cached, ..entry.calibration })
}

pub fn store(device: &Device, calibration: &Calibration) {
    let Some((path, key)) = locate(device) else { return };
    let write = || -> io::Result<()> {
        let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec_pretty(&Entry {
            key,
            calibration: calibration.clone(),
        })?)?;
        file.persist(&path)?;
        Ok(())
    };
    if let Err(error) = write() {
        tracing::debug!("{} was not written: {error}", path.display());
    }
}
