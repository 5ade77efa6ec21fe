//! ggml's versions: those that were tested, and the differences that no function's name shows.

use std::fmt;

/// docs/ggml.md says where each came from, and which of its backends ran.
const TESTED: &[&str] = &["0.0.131", "0.9.7", "0.12.0", "1.0.0"];

pub struct Version {
    text: String,
    numbers: [u32; 3],
}

impl Version {
    pub fn new(text: String) -> Self {
        let parts = text.split(|c: char| !c.is_ascii_digit());
        let mut parts = parts.map(|part| part.parse().unwrap_or(0));
        Self { numbers: [(); 3].map(|()| parts.next().unwrap_or(0)), text }
    }

    pub fn warning(&self) -> Option<String> {
        (!TESTED.contains(&self.text.as_str())).then(|| {
            format!(
                "ggml {self} is untested, unlike {}; `opdock check --device ggml` tests it",
                TESTED.join(", ")
            )
        })
    }

    /// Before 0.9, versions were `0.0.N`. Those have no kind for integrated GPUs, no `device_id`
    /// among a device's properties, and no casts of integers.
    pub fn is_early(&self) -> bool {
        self.numbers < [0, 9, 0]
    }

    /// The rows of an attention mask must be a multiple of this.
    pub fn mask_rows(&self) -> usize {
        if self.numbers < [0, 9, 5] { 64 } else { 1 }
    }

    /// Whether `ggml_gated_delta_net` takes each sequence's state as one row. Its asserted shapes
    /// have changed more than once, so a version that was not tested gives `None`.
    pub fn has_flat_delta_state(&self) -> Option<bool> {
        match self.numbers {
            [0, 12, _] => Some(true),
            [1, 0, _] => Some(false),
            _ => None,
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_untested_version_is_warned_of() {
        assert_eq!(Version::new("0.12.0".into()).warning(), None);
        let warning = Version::new("0.12.1-dev".into()).warning().unwrap();
        assert!(warning.starts_with("ggml 0.12.1-dev is untested"), "{warning}");
    }

    #[test]
    fn versions_compare_as_numbers() {
        let rows = |text: &str| Version::new(text.into()).mask_rows();
        assert_eq!(["0.0.6191", "0.9.4-dev", "0.10.0", "1.0.0"].map(rows), [64, 64, 1, 1]);
    }
}
