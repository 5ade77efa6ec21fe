//! Why something is not valid, and what may have been meant.

/// Why a node, a type or a name is not valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct OpError(String);

impl OpError {
    /// An error with this message.
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::OpError::new(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;

/// The candidate that is spelt most like `name`, if any is close.
#[doc(hidden)]
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name: String = name.chars().take(64).flat_map(char::to_lowercase).collect();
    let likeness = |candidate: &str| strsim::normalized_damerau_levenshtein(&name, candidate);
    let best = candidates.into_iter().min_by(|a, b| likeness(b).total_cmp(&likeness(a)))?;
    (likeness(best) > 0.3).then_some(best)
}

pub(crate) fn suggestion<'a>(name: &str, candidates: impl Iterator<Item = &'a str>) -> String {
    nearest(name, candidates).map_or_else(String::new, |best| format!("; did you mean `{best}`?"))
}
